"""`lightning-sched show`: plans before a run, and what runs really did."""

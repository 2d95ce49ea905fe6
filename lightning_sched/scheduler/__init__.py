"""`Scheduler`, which brings the engine to any training loop."""

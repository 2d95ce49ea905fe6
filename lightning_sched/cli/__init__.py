"""The `lightning-sched` command. Only `fit` and the built-in task import Lightning."""

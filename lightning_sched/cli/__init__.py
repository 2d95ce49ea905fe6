"""The `lightning-sched` command. Only `commands.fit` and the built-in task import Lightning."""

"""The `lightning-sched` command, and its keys in a user's own Hydra app. Lightning is imported only to train."""

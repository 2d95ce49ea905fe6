"""Hydra's config files. Importing this package, as `pkg://lightning_sched.conf` does, registers the schemas."""

from lightning_sched.cli.schemas import register

register()

"""Hydra's config files. Importing this package, as `pkg://lightning_sched.conf` does, registers the schemas."""

from lightning_sched.cli.hydra_glue.peaks import register_peaks
from lightning_sched.cli.hydra_glue.schemas import register

register()
register_peaks()

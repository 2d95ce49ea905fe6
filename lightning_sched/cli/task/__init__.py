"""The built-in task. Saved configs name its model by this module."""

from lightning_sched.cli.task.model import ByteTransformer as ByteTransformer

"""Saved configs name the built-in data by this module."""

from lightning_sched.cli.task.data import TextData as TextData

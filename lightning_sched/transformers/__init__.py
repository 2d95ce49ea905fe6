"""`attach`: the engine under transformers' Trainer. No other part of the package imports transformers."""

from lightning_sched.transformers.adapter import attach

__all__ = ["attach"]

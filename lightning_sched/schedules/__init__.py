"""Durations, shapes, combinators and their check. Nothing here knows of optimizers."""

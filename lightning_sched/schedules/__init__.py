"""Durations, shapes, combinators and the plan of a run. Nothing here knows of optimizers."""

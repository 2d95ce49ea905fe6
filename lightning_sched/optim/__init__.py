"""Optimizer configs, parameter groups and update rules. Only building an optimizer imports torch."""

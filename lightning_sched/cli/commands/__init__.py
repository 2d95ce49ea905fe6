"""`train`, `resume`, `branch` and `steer`, and their parts."""

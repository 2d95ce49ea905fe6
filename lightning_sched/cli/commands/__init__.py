"""`train`, `resume` and `steer`, and their parts."""

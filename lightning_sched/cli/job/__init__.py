"""A composed config, read and checked into a `Job` before Lightning is imported."""

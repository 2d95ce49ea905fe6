"""`train` and `show`, and their parts."""

"""`Engine` carries out a plan: it writes the values of every update, and checks that they arrive."""

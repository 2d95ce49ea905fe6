"""What a run is meant to do: its options, plans and edits, its saved state, and how a resume reconciles the two.

All of it is plain data and pure functions. It needs no torch, so `show` uses it too.
"""

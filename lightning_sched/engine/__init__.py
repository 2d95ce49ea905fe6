"""Decides and writes every value of one optimizer, in any training loop. Start at `controller`."""

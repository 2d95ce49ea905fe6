"""Rules that split a module's parameters into groups."""

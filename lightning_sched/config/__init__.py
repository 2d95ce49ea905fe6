"""The base of all configs: parsing, files, and errors that name their place."""

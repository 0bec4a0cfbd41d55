"""Keeps a run alive when a batch runs out of memory, by running that batch in parts. It knows no framework."""

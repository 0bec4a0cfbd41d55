"""Runs steps, reads their memory, and puts everything back."""

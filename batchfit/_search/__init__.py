"""Chooses the sizes to try, and finds the limits of a run."""

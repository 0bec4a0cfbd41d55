"""Applies a plan to a running trainer. The driver makes the plan, and an adapter for each trainer carries it out."""

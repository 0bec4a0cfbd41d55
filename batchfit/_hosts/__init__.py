"""Applies a plan to a running trainer. The driver makes the plan, and a host for each trainer carries it out."""

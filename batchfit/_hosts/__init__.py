"""Applies a plan to a running trainer. The driver decides; each trainer's folder only acts."""

"""Keras on every backend."""

"""Hugging Face's `Trainer`."""

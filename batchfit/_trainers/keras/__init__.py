"""Keras's `fit`, and KerasTuner."""

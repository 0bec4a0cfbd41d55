"""TensorFlow: device memory, saved state and tf.data."""

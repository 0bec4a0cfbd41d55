"""JAX: device memory and saved state."""

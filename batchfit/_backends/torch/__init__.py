"""torch: device memory, saved state, batches and a trial step."""

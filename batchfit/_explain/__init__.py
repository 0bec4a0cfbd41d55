"""Says where the memory goes, and watches for leaks."""

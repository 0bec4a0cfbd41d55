"""Everything that is decided from facts alone: the allowed sizes, the rate and its warm-up."""

"""The public functions: they tell what they were given, and hand it to its framework."""

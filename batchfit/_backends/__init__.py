"""What each framework contributes: devices, saved state, kinds of data and steps."""

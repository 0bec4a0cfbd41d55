"""Runs a padded batch in sorted, trimmed parts, where that is seen to be exact and predicted to be faster."""

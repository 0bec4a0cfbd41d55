"""Data of any kind: its rows, its longest rows, and itself at another batch size."""

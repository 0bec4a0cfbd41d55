"""A dry run puts this folder on the path of the processes that its script starts."""

"""Where a Lightning callback that release 0.1.0 pickled looks for the class of its record."""


class Record:
    """Its attributes are those of format 1 in a checkpoint."""

"""Where a Trainer or a Tuner that release 0.1.0 pickled looks for the Tuner's callback."""

import sys

from batchfit._hosts.lightning import callback

sys.modules[f"{__name__}.callback"] = callback

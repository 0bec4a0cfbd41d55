"""Names a job by what its memory depends on. The learning rate, the seed and all values are left out."""

import hashlib
import math
import sys

from batchfit._core.options import Options
from batchfit._data.data import Data
from batchfit._data.nodes import arrays_in, shape_of
from batchfit._data.rows import NO_ROWS
from batchfit._trial.runner import Runner

_LIBRARIES = ("batchfit", "torch", "tensorflow", "jax", "keras", "lightning", "pytorch_lightning", "transformers")
#: Routing and masks make the bytes of a forward pass vary a little with the weights, so they count only this closely.
_OUTPUT_RATIO = 1.25


def digest(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def _shapes(data: Data | None, size: int) -> object:
    if data is None or data.trial_rows is NO_ROWS:
        return None
    rows = (data.fixed and data.batch_size) or size
    batches = (data.batch(rows, draw) for draw in data.trial_rows.heavy_draws)
    return [[(shape_of(array), str(getattr(array, "dtype", ""))) for array in arrays_in(one)] for one in batches]


def job_key(runner: Runner, options: Options, smallest_size: int) -> str | None:
    """None where no model is seen, since one step function cannot then be told from another."""
    workload, run, anatomy = runner.workload, runner.workload.run, runner.workload.anatomy()
    if not anatomy.weights:
        return None
    # A crop, a stride or a number of hops is in no weight's shape, but shows in what the modules give.
    output_bytes = sum(call.output_bytes for call in runner.first_calls(smallest_size))
    return digest(
        [(weight.shape, weight.nbytes, weight.trainable) for weight in anatomy.weights],
        [kind for _, kind in anatomy.layers.values()],
        round(math.log(1 + output_bytes, _OUTPUT_RATIO)),
        (_shapes(run.data, smallest_size), _shapes(run.validation, smallest_size)),
        run.optimizer and [(one.lineage, one.has_momentum) for one in (run.optimizer, *run.optimizer.others)],
        (type(workload).__name__, workload.memory_settings()),
        (options.mode, options.margin, options.tolerance, options.steps_per_trial, options.training, options.recover),
        (runner.device.name, runner.device.total(), runner.limit, run.devices, workload.ranks.index),
        [getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES],
    )

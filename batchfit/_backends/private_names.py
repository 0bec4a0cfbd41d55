"""The private names of other libraries that batchfit relies on. They are checked before anything is changed.

Each list goes from `module:object` to the names that this object has, or that the code of its module assigns.
"""

import dis
import functools
import pkgutil
import sys
from typing import Any

from batchfit._core.errors import BatchFitError
from batchfit._trial.closures import code_in

_KERAS = {
    "keras:Layer": "_layers _flatten_layers _call_has_training_arg _trainable_variables _non_trainable_variables",
    "keras:Model": "_symbolic_build _compile_loss _compile_metrics _loss_tracker _eval_epoch_iterator",
    "keras:Sequential": "_functional",
    "keras:Function": "_nodes_by_depth _outputs_struct _run_through_graph",
    "keras:Variable": "_value",
    "keras:Optimizer": "_get_current_learning_rate _learning_rate _iterations _trainable_variables _tracker",
    "keras:metrics.MeanMetricWrapper": "_fn _fn_kwargs",
    "keras.src.trainers.compile_utils:CompileLoss": "_flat_losses",
    "keras.src.trainers.data_adapters.array_data_adapter:ArrayDataAdapter": "_inputs _batch_size",
    "keras.src.trainers.data_adapters.py_dataset_adapter:PyDatasetAdapter": "_output_signature",
}
_TENSORFLOW = {
    "tensorflow:data.Dataset": "_inputs _variant_tensor _flat_structure _as_serialized_graph",
    "tensorflow.python.data.ops.batch_op:_BatchDataset": "_input_dataset _batch_size _drop_remainder",
    "tensorflow.python.data.ops.padded_batch_op:_PaddedBatchDataset": "_padded_shapes _padding_values",
    "tensorflow.python.data.ops.map_op:_ParallelMapDataset": "_map_func _num_parallel_calls _deterministic",
    "tensorflow.python.data.ops.shuffle_op:_ShuffleDataset": "_buffer_size _seed _seed2 _reshuffle_each_iteration",
    "tensorflow.python.data.ops.take_op:_TakeDataset": "_count",
    "tensorflow.python.data.ops.cache_op:CacheDataset": "_filename",
    "tensorflow.python.eager.context:Context": "_handle _rng",
    "tensorflow.python.eager.def_function:Function": "_initialize _function_cache",
    "tensorflow.python.framework.registry:Registry": "_registry",
}
_TORCH = {
    "torch:Tensor": "_version _base _is_view _backward_hooks _post_accumulate_grad_hooks",
    "torch:UntypedStorage": "_cdata",
    "torch:_C": "_current_autograd_node _jit_debug_module_iterators _swap_tensor_impl",
    "torch:_C._functions.NllLossBackward0": "_saved_ignore_index _saved_reduction _sequence_nr _input_metadata",
    "torch:autograd": "_get_sequence_nr _profiler_enabled",
    "torch:amp.GradScaler": "_init_scale _scale",
    "torch:nn.Module": "_modules _parameters _buffers _forward_hooks _forward_pre_hooks _compiled_call_impl",
    "torch:nn.modules.batchnorm": "_BatchNorm",
    "torch:optim.lr_scheduler.LRScheduler": "_last_lr",
    "torch:optim.lr_scheduler.SequentialLR": "_schedulers",
    "torch:optim.lr_scheduler.ChainedScheduler": "_schedulers",
    "torch:utils.data.DataLoader": "_iterator",
}
_ACCELERATE = {
    "accelerate:Accelerator": "_models _is_accelerate_prepared",
    "accelerate.state:GradientState": "_set_sync_gradients",
}
_TRANSFORMERS = {"transformers:Trainer": "_inner_training_loop _prepare_inputs _train_batch_size _eval_dataloaders"}
_LIGHTNING = {
    ":Trainer": "_checkpoint_connector _data_connector _logger_connector _evaluation_loop _results",
    ":LightningModule": "_trainer _on_before_batch_transfer _param_requires_grad_state",
    ".loops:_FitLoop": "_data_source _combined_loader",
    ".loops:_TrainingEpochLoop": "_batches_that_stepped _build_kwargs _results batch_progress",
    ".loops:_EvaluationLoop": "_data_source _combined_loader _max_batches _results",
    ".loops:_AutomaticOptimization": "_make_closure",
    ".loops.optimization.automatic:Closure": "_step_fn _zero_grad_fn",
    ".strategies:Strategy": "_lightning_optimizers",
    ".trainer:call": "_call_strategy_hook _call_lightning_module_hook",
    ".trainer.connectors:data_connector": "_request_dataloader",
    ".trainer.connectors.callback_connector:_CallbackConnector": "_default_root_dir",
    ".trainer.connectors.data_connector:_DataConnector": "_requires_distributed_sampler",
    ".utilities:CombinedLoader": "_mode _spec",
    ".utilities:exceptions": "_TunerExitException",
    ".utilities.parsing:save_hyperparameters": "_hparams_initial",
}


def _of_lightning(namespace: str, fabric: str) -> dict[str, str]:
    saved_arguments = "__pl_saved_args __pl_saved_kwargs __pl_saved_arg_names"
    in_namespace = {namespace + place: names for place, names in _LIGHTNING.items()}
    return in_namespace | {
        f"{fabric}.utilities.data:_wrap_init_method": saved_arguments,
        "torchmetrics:Metric": "_forward_cache",
    }


NAMES = {
    "keras": _KERAS,
    "tensorflow": _TENSORFLOW,
    "torch": _TORCH,
    "accelerate": _ACCELERATE,
    "transformers": _TRANSFORMERS,
    "lightning.pytorch": _of_lightning("lightning.pytorch", "lightning.fabric"),
    "pytorch_lightning": _of_lightning("pytorch_lightning", "lightning_fabric"),
}


@functools.cache
def _is_assigned_in(module: str, name: str) -> bool:
    """Whether the module's installed code assigns `name`. Other libraries patch the live classes."""
    whole = getattr(sys.modules[module].__loader__, "get_code", lambda _: None)(module)
    for code in code_in(whole) if whole else ():
        steps = dis.get_instructions(code) if name in code.co_names else ()
        if name in code.co_consts or any(step.opname == "STORE_ATTR" and step.argval == name for step in steps):
            return True
    return False


def _has(owner: Any, name: str) -> bool:
    modules = (part.__module__ for part in getattr(owner, "__mro__", [owner]) if hasattr(part, "__module__"))
    return hasattr(owner, name) or any(_is_assigned_in(module, name) for module in modules if module in sys.modules)


def missing(*libraries: str) -> str | None:
    """The first name that one of these libraries lacks, of those that the program has imported."""
    for library in filter(sys.modules.get, libraries):
        for place, names in NAMES[library].items():
            try:
                owner = pkgutil.resolve_name(place)
            except (ImportError, AttributeError):
                return place.replace(":", ".")
            for name in names.split():
                if not _has(owner, name):
                    return f"{place.replace(':', '.')}.{name}"
    return None


def require(*libraries: str) -> None:
    if name := missing(*libraries):
        raise BatchFitError(
            f"batchfit relies on {name}, which this release of its library does not have. Nothing was changed. "
            "Upgrade batchfit, or install a release that it was tested with."
        )

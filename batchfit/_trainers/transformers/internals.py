"""The private parts of `Trainer`, and the ways round those that it lacks."""

import contextlib
import copy
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import transformers

from batchfit._backends.torch import sharding
from batchfit._core.errors import InputError
from batchfit._data.nodes import Batch
from batchfit._trainers.overrides import LastingOverride, Override

LIBRARIES = ("transformers", "accelerate", "torch")


def around_training(trainer: transformers.Trainer, replacement: Callable[..., Any]) -> Override:
    """The model has been made and its checkpoint loaded by then, and nothing depends on the batch size yet."""
    return LastingOverride(trainer, "_inner_training_loop", replacement)


def refuse_unsupported(trainer: transformers.Trainer) -> None:
    args, kind = trainer.args, trainer.accelerator.distributed_type.name
    if args.deepspeed or kind == "DEEPSPEED":
        raise InputError("batchfit does not support DeepSpeed, which owns the batch size and the step. Remove one.")
    if kind == "XLA":
        raise InputError("batchfit does not support TPUs or other XLA devices. Set the batch size yourself.")
    if kind == "FSDP" and not trainer.accelerator.is_fsdp2:
        raise InputError('batchfit does not support the Trainer under FSDP 1. Pass fsdp_config={"version": 2}.')
    if kind not in ("NO", "FSDP") and not kind.startswith("MULTI_"):
        raise InputError(f"batchfit does not support the Trainer under {kind}. Use one device, DDP or FSDP.")
    layout = getattr(getattr(trainer.model, "config", None), "distributed_config", None)
    if (getattr(layout, "pp_size", None) or 1) > 1:
        raise InputError("batchfit does not support pipeline parallelism. Shard the model with FSDP.")
    rows_of_one_rank = trainer._train_batch_size * args.gradient_accumulation_steps
    if trainer.get_total_train_batch_size(args) != rows_of_one_rank * args.world_size:
        raise InputError("batchfit does not support the Trainer under tensor, context or sequence parallelism.")
    if args.world_size > 1 and trainer.accelerator.split_batches:
        raise InputError("batchfit does not support split_batches=True. Turn it off, and give the size of one device.")
    if args.n_gpu > 1:
        raise InputError(
            f"The Trainer would spread each batch over {args.n_gpu} cards with DataParallel, which batchfit cannot "
            f"size. Start the script with `torchrun --nproc-per-node {args.n_gpu}`, or set CUDA_VISIBLE_DEVICES=0."
        )
    if args.auto_find_batch_size:
        raise InputError("auto_find_batch_size=True would restart the run that batchfit has sized. Remove it.")


def shard_model(trainer: transformers.Trainer) -> None:
    """Shards the model as the loop would in a moment, unless it is sharded already."""
    if trainer.is_fsdp_enabled and not sharding.is_sharded(trainer.model):
        # accelerate insists on an optimizer, which it points at the shards.
        optimizer = trainer.optimizer or torch.optim.SGD(trainer.model.parameters())
        trainer.model = trainer.model_wrapped = trainer.accelerator.prepare(trainer.model, optimizer)[0]
        trainer.accelerator.free_memory()
        if hasattr(trainer.model, "generate"):
            torch.distributed.fsdp.register_fsdp_forward_method(trainer.model, "generate")


def _deferral(trainer: transformers.Trainer) -> tuple[Any, str]:
    """The method under which the loop runs all batches of an update but the last. FSDP then keeps whole gradients."""
    is_the_trainers = getattr(trainer, "is_distributed_loading_by_transformers", False)
    return (trainer, "_defer_fsdp_gradient_reduction") if is_the_trainers else (trainer.accelerator, "no_sync")


def defers_reducing(trainer: transformers.Trainer) -> bool:
    """Whether the user's own run does."""
    reduces_each_batch = trainer.accelerator.gradient_state.plugin_kwargs.get("sync_each_batch")
    return trainer.args.gradient_accumulation_steps > 1 and not reduces_each_batch


def reducing_deferred(trainer: transformers.Trainer) -> contextlib.AbstractContextManager[None]:
    owner, name = _deferral(trainer)
    return getattr(owner, name)() if owner is trainer else owner.no_sync(trainer.model)


def reducing_each_batch(trainer: transformers.Trainer) -> Override:
    return Override(*_deferral(trainer), lambda *_, **__: contextlib.nullcontext())


def set_sizes(trainer: transformers.Trainer, batch_size: int, accumulation: int) -> None:
    trainer.args.per_device_train_batch_size = trainer._train_batch_size = batch_size
    trainer.args.gradient_accumulation_steps = accumulation


def sizes_of(trainer: transformers.Trainer) -> tuple[int, int]:
    return trainer.args.per_device_train_batch_size, trainer.args.gradient_accumulation_steps


def set_evaluation_size(trainer: transformers.Trainer, batch_size: int) -> None:
    trainer.args.per_device_eval_batch_size = batch_size
    vars(trainer).pop("_eval_dataloaders", None)  # those with persistent workers are kept


@contextlib.contextmanager
def with_plain_loaders(trainer: transformers.Trainer) -> Iterator[None]:
    """The trainer's loaders then cover the rows of all ranks, and leave their batches on the host."""
    with Override(trainer.accelerator, "prepare_data_loader", lambda _, loader, *__, **___: loader):
        try:
            yield
        finally:
            vars(trainer).pop("_eval_dataloaders", None)


def unobserved(trainer: transformers.Trainer) -> Override:
    """A step may call `self.log`."""
    return Override(trainer.callback_handler, "call_event", lambda _, event, args, state, control, **__: control)


@contextlib.contextmanager
def as_at_the_start(trainer: transformers.Trainer, steps: float) -> Iterator[None]:
    """A loss may read how far the run has come, which the trainer fills in only as its loop begins."""
    original = trainer.state
    trainer.state = state = copy.deepcopy(original)
    state.max_steps = math.ceil(steps) if 0 < steps < math.inf else 1
    state.epoch, state.num_train_epochs = original.epoch or 0, math.ceil(trainer.args.num_train_epochs)
    try:
        yield
    finally:
        trainer.state = original


def model_for_trials(trainer: transformers.Trainer) -> Any:
    """The model with its precision, and without DDP's wrapper. This changes it, so it must have been saved."""
    trainer.accelerator._models.clear()
    trainer.accelerator.gradient_state._set_sync_gradients(True)
    if trainer.is_fsdp_enabled:  # FSDP sets the precision
        return trainer.model
    is_placed = sharding.is_sharded(trainer.model)
    return trainer.accelerator.prepare_model(trainer.model, False if is_placed else None, evaluation_mode=True)


def checkpoint_activations_as_the_loop_will(trainer: transformers.Trainer) -> None:
    """Releases that have `activation_checkpointing` turn it on as `train` begins. Older ones do so after the search."""
    args, is_recent = trainer.args, hasattr(trainer.args, "activation_checkpointing")
    is_wanted = args.activation_checkpointing if is_recent else args.gradient_checkpointing
    if not is_wanted or (is_recent and trainer.is_in_train):
        return
    keywords = dict((args.activation_checkpointing_kwargs if is_recent else args.gradient_checkpointing_kwargs) or {})
    placement = {name: keywords.pop(name) for name in ("every_n_layers", "offload") if name in keywords}
    enable = getattr(trainer.model, "activation_checkpointing_enable", None)
    (enable or trainer.model.gradient_checkpointing_enable)(keywords or None, **placement)


def prepares_its_own_inputs(trainer: transformers.Trainer) -> bool:
    return type(trainer)._prepare_inputs is not transformers.Trainer._prepare_inputs


def prepared(trainer: transformers.Trainer, model: torch.nn.Module, batch: Batch) -> Any:
    """What `training_step` makes of the loader's batch, before the forward pass. A trainer may generate it there."""
    for owner in (model, trainer.optimizer):  # a schedule-free optimizer has a mode too
        getattr(owner, "train", list)()
    return trainer._prepare_inputs(batch)


def on_prepared_inputs(trainer: transformers.Trainer, step: Callable[..., Any]) -> Callable[..., Any]:
    """`step` for what `prepared` gave. However often it is called, the trainer counts one batch."""
    counts = {name: value for name, value in vars(trainer).items() if type(value) is int}

    def on_inputs(*args: Any, **kwargs: Any) -> Any:
        vars(trainer).update(counts)
        with Override(
            trainer, "_prepare_inputs", lambda _, batch: transformers.Trainer._prepare_inputs(trainer, batch)
        ):
            return step(*args, **kwargs)

    return on_inputs


def as_one_update(trainer: transformers.Trainer, batches: Sequence[Batch]) -> tuple[list[Any], Any]:
    """The batches as the loop would hand them to `training_step`, and the count of tokens that goes with them."""
    set_batches_of_update(trainer, len(batches))
    return trainer.get_batch_samples(iter(batches), len(batches), trainer.args.device)


class _PreparedError(Exception):
    """Ends `evaluate` before its first batch."""


def prepare_evaluation(trainer: transformers.Trainer) -> None:
    """What `evaluate` sets for its steps, as `Seq2SeqTrainer` does for generation."""

    def stop(*_: object) -> None:
        raise _PreparedError

    with Override(trainer, "get_eval_dataloader", stop), contextlib.suppress(_PreparedError):
        trainer.evaluate()


def loss_without_backward(trainer: transformers.Trainer, step: Callable[[], Any]) -> Any:
    """What `step` hands to the backward pass, which is not run. None if it does so more or less than once."""
    losses: list[Any] = []
    with Override(trainer.accelerator, "backward", lambda _, loss, **__: losses.append(loss)):
        step()
    return losses[0] if len(losses) == 1 else None


def set_batches_of_update(trainer: transformers.Trainer, count: int) -> None:
    """What `training_step` divides the loss by, unless a count of items has done that."""
    trainer.current_gradient_accumulation_steps = count


def data_and_observers(trainer: transformers.Trainer) -> list[Any]:
    """What hangs on the trainer, and no step changes."""
    return [trainer.train_dataset, trainer.eval_dataset, trainer.callback_handler, trainer.processing_class]

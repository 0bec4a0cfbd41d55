"""A trial step for a plain `torch.nn.Module`."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from batchfit._backends import registry
from batchfit._backends.torch import averages, observing, optimizers, sharding, wrappers
from batchfit._backends.torch.anatomy import anatomy_of
from batchfit._backends.torch.devices import device_for, main_device
from batchfit._backends.torch.inputs import layer_inputs_of
from batchfit._backends.torch.loop import Loop, total_of
from batchfit._core.errors import InputError
from batchfit._data.nodes import Batch, map_leaves
from batchfit._plan.run import Run
from batchfit._trial.device import Step
from batchfit._trial.observation import Call, StepSeen
from batchfit._trial.ranks import Ranks
from batchfit._trial.snapshot import Snapshot
from batchfit._trial.workload import Anatomy, LayerInputs, Workload

_TARGET_KEYS = ("labels", "label", "targets", "target", "y")


@dataclasses.dataclass
class Recipe:
    """How the user's loop turns a batch into an update."""

    optimizer: torch.optim.Optimizer | None = None
    loss_fn: Callable[..., Any] | None = None
    compute_loss: Callable[..., Any] | None = None
    autocast: Any = None
    trains: bool = True

    def check(self, model: torch.nn.Module) -> None:
        if self.loss_fn and self.compute_loss:
            raise InputError("Both loss_fn and compute_loss were given. Pass one of them.")
        for name, function in (("loss_fn", self.loss_fn), ("compute_loss", self.compute_loss)):
            if isinstance(function, type):
                raise InputError(f"{name}={function.__name__} is a class. Pass an instance: {function.__name__}().")
            if not (function is None or callable(function)):
                raise InputError(f"{name}={function!r:.80} cannot be called. Pass a function or a loss module.")
        if self.autocast not in (None, torch.float16, torch.bfloat16):
            raise InputError(f"autocast={self.autocast!r} is not known. Use torch.bfloat16, torch.float16 or None.")
        if self.optimizer is not None and not isinstance(self.optimizer, torch.optim.Optimizer):
            raise InputError(
                f"optimizer={self.optimizer!r} is not a torch optimizer. Pass the one that you train with."
            )
        trainable = {id(weight) for weight in model.parameters() if weight.requires_grad}
        if self.trains and not trainable:
            raise InputError("The model has no trainable weights. To size inference, pass training=False.")
        groups = self.optimizer.param_groups if self.optimizer else []
        if (
            self.trains
            and groups
            and trainable.isdisjoint(id(weight) for group in groups for weight in group["params"])
        ):
            raise InputError("The optimizer holds none of the model's weights. Build it from model.parameters().")


class ModuleWorkload(Workload):
    can_accumulate = can_recompute = True

    def __init__(self, model: torch.nn.Module, recipe: Recipe, run: Run, state: Sequence[object], ranks: Ranks) -> None:
        self._model, self._recipe, self.trains, self.ranks = model, recipe, recipe.trains, ranks
        self._optimizer = wrappers.bare(recipe.optimizer)
        facts = optimizers.facts(self._optimizer) if self._optimizer else None
        if recipe.optimizer is None and self.trains:
            self._optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], 1e-6)
            facts = dataclasses.replace(optimizers.facts(self._optimizer), rate=None)
            run = run.with_note("no optimizer was given, so Adam's state is assumed")
        self.run = dataclasses.replace(run, optimizer=facts)
        self._where = main_device([model])
        self._backward = wrappers.backward_of(model)
        is_scaled = recipe.autocast is torch.float16 or self._backward.scaler is not None
        self._scaler = torch.amp.GradScaler(self._where.type, init_scale=1.0, enabled=is_scaled)
        if (steps := self._backward.accumulation()) > 1:
            note = f"your accelerator accumulates {steps} batches; give it the result's accumulation_steps"
            self.run = dataclasses.replace(self.run, accumulation=steps).with_note(note)
        self._roots = [model, self._optimizer, self._scaler, recipe.loss_fn, recipe.compute_loss, *state]
        self._keeps_float64 = any(weight.dtype is torch.float64 for weight in model.parameters())
        self.device = device_for(self._where, lambda: self._roots)

    def save(self) -> Snapshot:
        return Snapshot(registry.savers(), self._roots, for_trials=True)

    def ready(self) -> None:
        if not self.trains:
            self._model.eval()
        elif not any(layer.training for layer in _inside(self._model).modules()):
            self._model.train()
        self._model.zero_grad()
        self.run = dataclasses.replace(self.run, averages=averages.moving_averages(self._model, self._roots))

    def memory_settings(self) -> object:
        return self._recipe.autocast, type(self._model).__name__

    def anatomy(self) -> Anatomy:
        return anatomy_of([self._model, self._optimizer])

    def note_calls(self, size: int, calls: list[Call]) -> None:
        observing.note_calls(self.train_step(size, 0), self.anatomy().layers, calls)

    def scaled_optimizers(self) -> Sequence[Any]:
        return [self._optimizer] if self.trains and self._recipe.optimizer else []

    def step_seen(self, size: int, draw: int) -> StepSeen:
        return observing.step_seen(self.train_step(size, draw), [self._optimizer])

    def layer_inputs(self, sizes: Sequence[int], draw: int) -> list[LayerInputs]:
        return [layer_inputs_of(self._model, self.train_step(size, draw)) for size in sizes[:2]]

    def train_step(self, size: int, draw: int) -> Step:
        batch = self.run.data.batch(size, draw)
        return (lambda: self._update(batch, {})) if self.trains else (lambda: self._evaluate(batch))

    def train_loop(self, size: int) -> Callable[[int], object]:
        if not self.trains:
            return super().train_loop(size)
        names: dict[str, Any] = {}
        return lambda draw: self._update(self.run.data.batch(size, draw), names)

    def val_step(self, size: int, draw: int) -> Step:
        assert self.run.validation
        batch = self.run.validation.batch(size, draw)
        return lambda: self._evaluate(batch)

    def _update(self, host_batch: Any, names: dict[str, Any]) -> None:
        """`names` stands for a loop's variables: each holds its tensor until the next step assigns to it."""
        names["batch"], optimizer = self._on_device(host_batch), self._optimizer

        def loss_of(_: Any, batch: Batch) -> Any:
            with self._autocast():
                return self._loss(batch, {})

        def forward_and_backward() -> Any:
            if self.under_step:  # as under a Guard
                optimizer.zero_grad(set_to_none=not self.accumulates)
                loop = Loop(self._model, loss_of, self._scaler)
                with contextlib.closing(loop.tracked):
                    return self.under_step(names["batch"], loop.work_on(names["batch"], 1))
            # Loops clear the gradients before the forward pass or after it. After needs more, so that is tried.
            with self._autocast():
                loss = self._loss(names["batch"], names)
            optimizer.zero_grad(set_to_none=not self.accumulates)
            self._scaler.scale(loss).backward()
            return loss

        with self.ranks.alone(), torch.enable_grad(), self._backward.around(), optimizers.ensuring_state([optimizer]):
            if isinstance(optimizer, torch.optim.LBFGS):
                optimizer.step(forward_and_backward)
                return
            forward_and_backward()
            self._scaler.step(optimizer)
            self._scaler.update()

    def _evaluate(self, host_batch: Any) -> None:
        batch, recipe = self._on_device(host_batch), self._recipe
        with self.ranks.alone(), in_eval_mode(self._model), torch.no_grad(), self._autocast():
            if self.trains or recipe.loss_fn or recipe.compute_loss:
                self._loss(batch, {})
            else:
                self._call(_without_target(self._model, batch))

    def _autocast(self) -> Any:
        dtype = self._recipe.autocast
        return torch.autocast(self._where.type, dtype) if dtype and self.device.is_real else contextlib.nullcontext()

    def _on_device(self, batch: Batch) -> Any:
        def move(leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor) and leaf.dtype is torch.float64 and not self._keeps_float64:
                return leaf.to(self._where, torch.get_default_dtype())  # NumPy's default is not torch's
            return leaf.to(self._where) if hasattr(leaf, "to") else leaf

        is_packed = isinstance(batch, torch.nn.utils.rnn.PackedSequence)  # its batch sizes must stay on the host
        return batch.to(self._where) if is_packed else map_leaves(move, batch)

    def _call(self, inputs: Any) -> Any:
        required, names = _parameters(self._model)
        if isinstance(inputs, Mapping) and (len(required) != 1 or required[0] in inputs):
            return self._model(**{key: value for key, value in inputs.items() if names is None or key in names})
        if type(inputs) in (tuple, list) and (len(inputs) == 1 or names is None or len(names) >= len(inputs)):
            return self._model(*inputs)
        return self._model(inputs)

    def _loss(self, batch: Batch, names: dict[str, Any]) -> Any:
        recipe = self._recipe
        if recipe.compute_loss:
            loss = recipe.compute_loss(self._model, batch)
        elif recipe.loss_fn:
            inputs, target = _split(batch)
            output = names["output"] = self._call(inputs)
            loss = recipe.loss_fn(output, target)
        else:
            output = names["output"] = self._call(_without_target(self._model, batch))
            loss = getattr(output, "loss", output)
        loss = total_of(loss)
        if torch.is_grad_enabled() and not (torch.is_tensor(loss) and loss.numel() == 1):
            got = f"a tensor of shape {list(loss.shape)}" if torch.is_tensor(loss) else repr(type(loss).__name__)
            raise InputError(
                f"A train step needs a scalar loss, and got {got}. Pass loss_fn(output, target) or "
                "compute_loss(model, batch), or put labels in the batch if the model computes its own loss."
            )
        names["loss"] = loss
        return loss


@contextlib.contextmanager
def in_eval_mode(model: torch.nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


def _inside(model: torch.nn.Module) -> Any:
    """Past the wrappers of DDP, FSDP, Fabric and `torch.compile`, whose `forward` takes anything."""
    if isinstance(model, torch.nn.parallel.DistributedDataParallel) or sharding.is_older_wrapper(model):
        return _inside(model.module)
    inner = (vars(model).get("_modules") or {}) if not isinstance(model, torch.jit.ScriptModule) else {}
    return next((_inside(inner[name]) for name in ("_original_module", "_orig_mod") if name in inner), model)


def _parameters(model: torch.nn.Module) -> tuple[list[str], list[str] | None]:
    """The names that `forward` requires, and all that it takes (None: anything)."""
    forward = _inside(model).forward
    if isinstance(forward, torch.ScriptMethod):
        _, *arguments = forward.schema.arguments
        needed = [argument.name for argument in arguments if not argument.has_default_value()]
        return needed, [argument.name for argument in arguments]
    parameters = inspect.signature(forward).parameters.values()
    named = [
        parameter for parameter in parameters if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]
    required = [parameter.name for parameter in named if parameter.default is parameter.empty]
    return required, [parameter.name for parameter in named] if len(named) == len(parameters) else None


def _without_target(model: torch.nn.Module, batch: Batch) -> Any:
    names = _parameters(model)[1]
    return batch[: len(names)] if type(batch) in (tuple, list) and names else batch


def _split(batch: Batch) -> tuple[Any, Any]:
    if isinstance(batch, Mapping) and (key := next((key for key in _TARGET_KEYS if key in batch), None)):
        inputs = {name: value for name, value in batch.items() if name != key}
        return (next(iter(inputs.values())) if len(inputs) == 1 else inputs), batch[key]
    if isinstance(batch, tuple | list) and len(batch) >= 2:
        return (batch[0] if len(batch) == 2 else tuple(batch[:-1])), batch[-1]
    raise InputError(
        "loss_fn needs a target, and the batch has none: make it (inputs, target), or a dict with one of the keys "
        f"{', '.join(_TARGET_KEYS)}. For any other layout pass compute_loss(model, batch)."
    )

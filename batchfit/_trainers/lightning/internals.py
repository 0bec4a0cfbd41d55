"""All use of Lightning's private parts. Classes come from the trainer's own namespace."""

import collections
import contextlib
import copy
import importlib
import inspect
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from batchfit._core.errors import InputError, needs_temporary_space
from batchfit._data.nodes import Batch
from batchfit._trainers.lightning import strategies
from batchfit._trainers.lightning.base import LightningModule, Trainer
from batchfit._trainers.overrides import Override
from batchfit._trial.oom import is_oom

_STAGES = {"fit": "TRAINING", "validate": "VALIDATING", "test": "TESTING", "predict": "PREDICTING"}
_STEPS = {"validate": "validation", "test": "test", "predict": "predict"}


def namespace_of(value: object) -> str:
    packages = {kind.__module__.split(".")[0] for kind in type(value).__mro__}
    return "lightning.pytorch" if "lightning" in packages else "pytorch_lightning"


def part(owner: object, path: str = "") -> Any:
    """A module of the namespace that `owner` belongs to."""
    return importlib.import_module(f"{namespace_of(owner)}.{path}".rstrip("."))


def is_overridden(hook: str, module: LightningModule) -> bool:
    return part(module, "utilities.model_helpers").is_overridden(hook, module)


def refuse_unsupported(trainer: Trainer) -> None:
    strategies.refuse_unsupported(trainer)
    if "dataloader_iter" in inspect.signature(trainer.lightning_module.training_step).parameters:
        raise InputError("training_step takes `dataloader_iter`, so batchfit cannot hand it a batch. Take `batch`.")


def libraries_of(trainer: Trainer) -> tuple[str, str]:
    """The libraries whose private names a run needs."""
    return namespace_of(trainer), "torch"


def before_each_batch(trainer: Trainer, work: Callable[[Any], None]) -> Override:
    """`work` gets each training batch as the loader gave it, before any hook of the user's."""

    def instead(original: Callable[[Any], Any], batch: Batch) -> Any:
        if trainer.training:
            work(batch)
        return original(batch)

    return Override(trainer.precision_plugin, "convert_input", instead)


def before_optimizers(trainer: Trainer, work: Callable[[Callable[[], None]], None]) -> Override:
    """Run `work(make_optimizers)` when the model is on its device, and nothing depends on the batch size yet.

    No hook lies there: by `on_fit_start` the schedulers are sized, and the first rows may have been drawn.
    """

    def instead(original: Callable[..., None], *args: Any) -> None:
        override.undo()
        work(lambda: original(*args))

    method = "setup_optimizers" if stage_of(trainer) == "fit" else "setup_precision_plugin"
    override = Override(trainer.strategy, method, instead)
    return override


def before_schedulers_step(trainer: Trainer, work: Callable[[], None]) -> Override:
    def instead(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        work()
        original(*args, **kwargs)

    return Override(trainer.fit_loop.epoch_loop, "update_lr_schedulers", instead)


def stage_of(trainer: Trainer) -> str:
    return trainer.state.fn.value


def exit_quietly(trainer: Trainer) -> BaseException:
    return part(trainer, "utilities.exceptions")._TunerExitException()


def adds_distributed_sampler(trainer: Trainer, loader: Any) -> bool:
    return trainer._data_connector._requires_distributed_sampler(loader)


def rebuilds(trainer: Trainer, loader: Any) -> bool:
    """Whether Lightning will make another loader from this one's attributes."""
    return adds_distributed_sampler(trainer, loader) or bool(trainer.overfit_batches) or stage_of(trainer) == "predict"


@contextlib.contextmanager
def as_lightning_errors(trainer: Trainer) -> Iterator[None]:
    """Code that was written for Lightning's Tuner catches its `MisconfigurationException`."""
    try:
        yield
    except InputError as error:
        misconfigured = part(trainer, "utilities.exceptions").MisconfigurationException
        members = {"__module__": InputError.__module__, "__reduce__": lambda error: (InputError, error.args)}
        both = type(InputError.__name__, (InputError, misconfigured), members)
        raise both(*error.args).with_traceback(error.__traceback__) from error.__cause__


def updates_done(trainer: Trainer) -> int:
    """Unlike `global_step`, one for each batch however many optimizers there are."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def set_initial_hparam(owner: Any, name: str, value: int) -> None:
    """Loggers get this copy."""
    if name in getattr(owner, "_hparams_initial", ()):
        owner._hparams_initial[name] = value


def _loop(trainer: Trainer, stage: str) -> Any:
    if stage == "validate" and stage_of(trainer) == "fit":
        return trainer.fit_loop.epoch_loop.val_loop
    return getattr(trainer, f"{stage}_loop")


class DataSource:
    """Where a loop gets its loaders: a hook, or what was passed to the trainer."""

    def __init__(self, trainer: Trainer, stage: str) -> None:
        self._trainer, self._loop = trainer, _loop(trainer, stage)
        self._source = self._loop._data_source
        self.exists = self._source.instance is not None and self._source.is_defined()
        self.is_hook = self._source.is_module()
        self.owner = self._source.instance

    def load(self) -> Any:
        return part(self._trainer, "trainer.connectors.data_connector")._request_dataloader(self._source)

    def show(self, loaders: Any) -> None:
        """Answers `trainer.train_dataloader` and its like until the next run, which loads its own."""
        collection, mode = split_combined(loaders)
        usual = "max_size_cycle" if self._loop is self._trainer.fit_loop else "sequential"
        self._loop._combined_loader = combine(self._trainer, collection, mode or usual)

    def pass_through(self, change: Callable[[Callable[[], Any]], Any]) -> Override:
        """`change` gets the function that loads the user's loaders."""
        self._loop._combined_loader = None  # from an earlier fit, or from `lr_find`
        return Override(self._source, "dataloader", change)


def split_combined(loaders: Any) -> tuple[Any, str | None]:
    """The collection inside a CombinedLoader, and its mode."""
    return (loaders.iterables, loaders._mode) if type(loaders).__name__ == "CombinedLoader" else (loaders, None)


def combine(trainer: Trainer, loaders: Any, mode: str | None) -> Any:
    return part(trainer, "utilities").CombinedLoader(loaders, mode) if mode else loaders


def update_saved_arguments(loader: Any, original: Any) -> None:
    """To add its distributed sampler, Lightning builds a loader again from the arguments that it saw."""
    for new, old in ((loader, original), (loader.batch_sampler, original.batch_sampler)):
        saved = vars(new)
        if "__pl_saved_args" not in saved:
            continue
        names = ("dataset", "batch_size", "batch_sampler")
        changes = {name: saved[name] for name in names if name in saved and saved[name] is not getattr(old, name)}
        positional = zip(saved["__pl_saved_arg_names"], saved["__pl_saved_args"], strict=False)
        saved["__pl_saved_args"] = tuple(
            None if value is None else changes.get(name, value) for name, value in positional
        )
        keywords = saved["__pl_saved_kwargs"].items()
        saved["__pl_saved_kwargs"] = {
            name: None if value is None else changes.get(name, value) for name, value in keywords
        }


def show_epoch_length(trainer: Trainer, batches: float) -> None:
    """Answers `trainer.num_training_batches`."""
    trainer.fit_loop.max_batches = batches


def _announce_training(trainer: Trainer, loaders: Any, batches: float) -> None:
    """Answers `estimated_stepping_batches` and `train_dataloader`, which would otherwise start reading data."""
    trainer.fit_loop._combined_loader = combine(trainer, split_combined(loaders)[0], "max_size_cycle")
    show_epoch_length(trainer, batches)


@contextlib.contextmanager
def training_announced(trainer: Trainer, loaders: Any, batches: float, accumulation: int) -> Iterator[None]:
    loop = trainer.fit_loop
    before = (loop._combined_loader, loop.max_batches, trainer.accumulate_grad_batches)
    _announce_training(trainer, loaders, batches)
    trainer.accumulate_grad_batches = accumulation
    try:
        yield
    finally:
        loop._combined_loader, loop.max_batches, trainer.accumulate_grad_batches = before


@contextlib.contextmanager
def progress_pretended(trainer: Trainer) -> Iterator[Callable[[int, int], None]]:
    """Yields a function that sets `current_epoch` and `global_step`."""
    epochs = trainer.fit_loop.epoch_progress.current
    updates = trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total

    def set_progress(epoch: int, update: int) -> None:
        epochs.processed, epochs.completed, updates.completed = epoch, epoch, update

    before = (epochs.processed, epochs.completed, updates.completed)
    try:
        yield set_progress
    finally:
        epochs.processed, epochs.completed, updates.completed = before


def recount_batches(checkpoint: dict[str, Any], ratio: float) -> None:
    """A resumed epoch goes on from its count of batches, and batches are now of another size."""
    if ratio == 1 or "loops" not in checkpoint:  # such as the part of a sharded one that is read ahead
        return
    for tracker in checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"].values():
        if isinstance(tracker, dict):  # some counts lag one behind, and must go on doing so
            shift = round(tracker["ready"] * ratio) - tracker["ready"]
            tracker.update({name: count + shift for name, count in tracker.items()})


def machinery(trainer: Trainer) -> list[object]:
    """The objects in which a step leaves counts, logged values and scaler state."""
    return [trainer, trainer.state, trainer.strategy, trainer.precision_plugin, trainer._logger_connector]


def _muted(callback: Any) -> Any:
    """A twin that code can still look up and read, and that hears nothing."""
    twin = copy.copy(callback)
    hooks = [name for name in dir(type(callback)) if name.startswith("on_") or name in ("setup", "teardown")]
    vars(twin).update(dict.fromkeys(hooks, lambda *_, **__: None))
    return twin


def is_muted(callback: Any) -> bool:
    return "setup" in vars(callback)


@contextlib.contextmanager
def unobserved(trainer: Trainer) -> Iterator[None]:
    """No callback hears of anything, and what is written beside the logs is thrown away."""
    names = ("callbacks", "_loggers", "profiler", "_default_root_dir")
    before = {name: vars(trainer)[name] for name in names}
    with needs_temporary_space():
        scratch = tempfile.TemporaryDirectory()
    with scratch as folder:
        logger = type("Logger", (part(trainer, "loggers.logger").DummyLogger,), {"log_dir": folder, "save_dir": folder})
        callbacks = list(map(_muted, trainer.callbacks))
        profiler = part(trainer, "profilers").PassThroughProfiler()
        loggers = [logger() for _ in trainer.loggers]
        vars(trainer).update(zip(names, (callbacks, loggers, profiler, folder), strict=True))
        try:
            yield
        finally:
            vars(trainer).update(before)


@contextlib.contextmanager
def module_left_detached(module: LightningModule) -> Iterator[None]:
    trainer, device = module._trainer, module.device
    try:
        yield
    finally:
        module.trainer = trainer
        module.to(device)


class Steps:
    """Single steps through the trainer's own loops. Changes the trainer: for use under a snapshot of `machinery`."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._module = trainer, trainer.lightning_module
        self._call = part(trainer, "trainer.call")
        self._stages = part(trainer, "trainer.states").RunningStage
        self._taken = 0
        if isinstance(trainer.strategy.model, DistributedDataParallel):  # the strategy would call its reducer
            trainer.strategy.model = self._module

    def make_optimizers(self, loaders: Any, batches: float, accumulates: bool) -> None:
        trainer = self._trainer
        _announce_training(trainer, loaders, batches)
        trainer.strategy.setup_optimizers(trainer)
        trainer.strategy.setup_precision_plugin()
        trainer.accumulate_grad_batches = 2 if accumulates else 1

    def announce(self, stage: str, loaders: Any, batches: list[float]) -> None:
        """Answers `trainer.val_dataloaders`, `num_val_batches` and their like."""
        loop = _loop(self._trainer, stage)
        loop._combined_loader = combine(self._trainer, split_combined(loaders)[0], "sequential")
        setattr(loop, "max_batches" if stage == "predict" else "_max_batches", batches)

    def _enter(self, stage: str, batch: Batch, index: int) -> Any:
        trainer = self._trainer
        trainer.state.stage = self._stages[_STAGES[stage]]
        batch = trainer.precision_plugin.convert_input(batch)
        batch = self._module._on_before_batch_transfer(batch, dataloader_idx=index)
        return self._call._call_strategy_hook(trainer, "batch_to_device", batch, dataloader_idx=index)

    def hook(self, name: str, *args: Any) -> None:
        self._call._call_lightning_module_hook(self._trainer, name, *args)

    def hook_if_it_can_run(self, name: str, *args: Any) -> None:
        try:
            self.hook(name, *args)
        except Exception as error:  # it may need a callback or a logger, and trials have neither
            if is_oom(error):
                raise

    def train(self, host_batch: Any) -> None:
        trainer, loop = self._trainer, self._trainer.fit_loop.epoch_loop
        batch = self._enter("fit", host_batch, 0)
        # Always the last batch before an update. Under accumulation that one finds the gradients alive.
        index = (self._taken + 1) * trainer.accumulate_grad_batches - 1
        loop.batch_progress.current.ready = index + 1
        self._taken += 1
        trainer._logger_connector.on_batch_start(batch)
        self.hook("on_train_batch_start", batch, index)
        arguments = loop._build_kwargs(collections.OrderedDict(), batch, index)
        if self._module.automatic_optimization:
            output = loop.automatic_optimization.run(trainer.optimizers[0], index, arguments)
        else:
            output = loop.manual_optimization.run(arguments)
        self.hook("on_train_batch_end", output, batch, index)
        trainer._logger_connector.on_batch_end()

    def evaluate(self, stage: str, host_batch: Any, index: int | None, with_hook: bool) -> None:
        """`index` is the loader's, where there are several."""
        trainer, name = self._trainer, f"{_STEPS[stage]}_step"
        batch = self._enter(stage, host_batch, index or 0)
        takes = part(trainer, "utilities.signature_utils").is_param_in_hook_signature
        arguments = [batch, 0] if takes(getattr(self._module, name), "batch_idx", min_args=2) else [batch]
        arguments_of_loader = [] if index is None else [index]
        logs = stage != "predict"
        if logs:
            trainer._logger_connector.on_batch_start(batch, index)
        output = self._call._call_strategy_hook(trainer, name, *arguments, *arguments_of_loader)
        if with_hook:
            batch_index = 1  # the first batch is the one that hooks save pictures of
            self.hook_if_it_can_run("on_validation_batch_end", output, batch, batch_index, *arguments_of_loader)
        if logs:
            trainer._logger_connector.on_batch_end()
            trainer._results.clear()

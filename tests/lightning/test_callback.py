import copy
import types
from pathlib import Path

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch

import batchfit
from tests.lightning.modules import (
    Data,
    Manual,
    Net,
    OwnLoaders,
    Scheduled,
    Steps,
    assert_same_weights,
    loader,
    passed,
    sizer,
    trainer,
)


class Older(Steps, pytorch_lightning.LightningModule):
    pass


#: The module's class, the arguments of `fit` at a batch size, and those of the trainer.
RUNS = {
    "loaders": (Net, passed, {"num_sanity_val_steps": 2}),
    "pytorch_lightning": (Older, passed, {"namespace": pytorch_lightning}),
    "datamodule": (Net, lambda size: (Data(size),), {}),
    "sampler, collate and workers": (
        Net,
        lambda size: (
            loader(
                size,
                sampler=torch.utils.data.SubsetRandomSampler(range(130), torch.Generator().manual_seed(1)),
                collate_fn=lambda rows: torch.utils.data.default_collate(rows[::-1]),
                num_workers=1,
                drop_last=True,
            ),
        ),
        {},
    ),
    "several validation loaders": (Net, lambda size: (loader(size), [loader(size), loader(2 * size)]), {}),
    "estimated_stepping_batches": (Scheduled, passed, {}),
    "manual, two optimizers": (Manual, passed, {}),
    "precision, clipping, accumulation": (
        Net,
        passed,
        {"precision": "bf16-mixed", "gradient_clip_val": 0.1, "accumulate_grad_batches": 2},
    ),
}


@pytest.mark.parametrize(("kind", "data", "arguments"), RUNS.values(), ids=RUNS)
def test_a_run_is_bit_for_bit_the_one_typed_in(kind, data, arguments):
    model = kind(lr=0.01, limit=40)
    trainer(sizer(None), **arguments).fit(model, *data(10))
    state = torch.get_rng_state()
    typed = kind(lr=0.04)
    trainer(**arguments).fit(typed, *data(40))
    assert_same_weights(model, typed)
    assert (model.sizes, model.val_sizes, model.rates) == (typed.sizes, typed.val_sizes, pytest.approx(typed.rates))
    assert torch.equal(state, torch.get_rng_state())


def test_loggers_checkpoints_counters_and_early_stopping_see_no_trial(tmp_path):
    def run(folder, model, *callbacks):
        observers = [pl.callbacks.EarlyStopping("val_loss", min_delta=9, patience=2), pl.callbacks.ModelCheckpoint()]
        logger = pl.loggers.CSVLogger(tmp_path / folder)
        logger.log_hyperparams({"seed": 0})  # so that both runs have the file in which batchfit logs its own
        on = {"enable_checkpointing": True, "enable_progress_bar": True, "log_every_n_steps": 2, "max_epochs": 9}
        fitted = trainer(*observers, *callbacks, logger=logger, **on)
        fitted.fit(model)
        files = sorted(str(each.relative_to(tmp_path / folder)) for each in (tmp_path / folder).rglob("*"))
        logged = Path(logger.log_dir, "metrics.csv").read_text()
        return files, logged, fitted.fit_loop.state_dict(), fitted.num_val_batches, model.batch_size

    assert run("found", OwnLoaders(limit=40), sizer(None)) == run("typed", OwnLoaders(40, lr=0.04))
    assert sorted(each.name for each in tmp_path.iterdir()) == ["found", "typed"]


def test_limit_5000_and_nothing_fits():
    trainer(callback := sizer(None, margin=0.1, tolerance=0.02), max_epochs=1).fit(Net(limit=5000), loader(rows=9000))
    assert 4400 <= callback.result.batch_size <= 4500
    with pytest.raises(batchfit.NothingFitsError):
        trainer(sizer()).fit(model := OwnLoaders(limit=0, stateful=False))
    assert (model.batch_size, model.sizes) == (10, [])


@pytest.mark.parametrize(("kind", "name"), [("DeepSpeedStrategy", "DeepSpeed"), ("XLAStrategy", "TPUs")])
def test_unsupported_strategies_are_refused_by_name(kind, name):
    strategy, module = type(kind, (pl.strategies.SingleDeviceStrategy,), {}), OwnLoaders()
    with pytest.raises(batchfit.InputError, match=f"does not support {name}"):
        trainer(sizer(), strategy=strategy()).fit(module)
    with pytest.raises(batchfit.InputError, match=f"does not support {name}"):
        batchfit.find_max_batch(module, trainer=trainer(strategy=strategy()))
    assert module.sizes == []


class AveragedAtStart(pl.Callback):
    def on_train_start(self, trainer, module):
        self.average = copy.deepcopy(module.net)


class AveragedLater(pl.Callback):
    def on_train_batch_end(self, trainer, module, *_):
        self.average = [each.detach().clone() for each in module.parameters()]


@pytest.mark.parametrize(
    "averaging", [AveragedAtStart, AveragedLater, lambda: pl.callbacks.StochasticWeightAveraging(0.1, 0.99)]
)
def test_a_run_ends_though_a_callbacks_copy_of_the_weights_takes_the_room(averaging):
    class Crowded(Net):
        def training_step(self, batch, batch_idx):
            has_a_copy = any(hasattr(each, "average") or getattr(each, "_initialized", 0) for each in callbacks)
            self.limit = 25 if has_a_copy else 40
            return super().training_step(batch, batch_idx)

    callbacks = [callback := sizer(None), averaging()]
    with pytest.warns(batchfit.BatchFitWarning, match="ran out of memory"):
        (fitted := trainer(*callbacks)).fit(Crowded(stateful=False), loader())
    assert (callback.result.batch_size, fitted.global_step) == (40, 10)


def test_a_callback_that_only_logs_sees_no_trial():
    starts = []

    class Logging(pl.Callback):
        def on_train_start(self, trainer, module):
            starts.append(types.SimpleNamespace(empty=True).empty)

    trainer(sizer(), Logging()).fit(Net(), loader())
    assert starts == [True]


@pytest.mark.parametrize("owner", ["module", "callback"])
def test_a_teacher_that_a_start_hook_loads_is_there_for_the_trials(owner):
    def load_teacher(module):
        module.teacher = torch.nn.Linear(4, 3).to(module.device)

    class Student(Net):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) + self.teacher(batch[0]).mean()

        def on_train_start(self):
            if owner == "module":
                load_teacher(self)

    class Loading(pl.Callback):
        def on_train_start(self, trainer, module):
            load_teacher(module)

    trainer(sizer(None), *[Loading()] * (owner == "callback")).fit(model := Student(limit=40), loader())
    assert model.sizes[0] == 40


def test_what_a_start_hook_prepares_is_there_for_the_trials():
    class Prepared(Net):
        def on_train_start(self):
            self.weight = 2

        def training_step(self, batch, batch_idx):
            return self.weight * super().training_step(batch, batch_idx)

    trainer(sizer()).fit(model := Prepared(), loader())
    assert model.sizes[0] == 40


@pytest.mark.parametrize("limits", [{"val_check_interval": 15}, {"limit_train_batches": 0.1, "limit_val_batches": 0.1}])
def test_no_interval_or_limit_becomes_an_error(limits):
    trainer(sizer(None, min_batch_size=20, effective_batch_size=20), **limits).fit(model := Net(), *passed(10))
    assert model.val_sizes[0] == model.sizes[0] == 20


def test_effective_batch_64_at_a_limit_of_20_makes_the_same_update():
    trainer(callback := sizer(None, effective_batch_size=64)).fit(
        model := Net(limit=20, stateful=False), loader(64, 256)
    )
    trainer().fit(typed := Net(stateful=False), loader(64, 256))
    assert (callback.result.batch_size, callback.result.accumulation_steps, callback.result.lr_factor) == (16, 4, 1)
    assert_same_weights(model, typed, atol=1e-6)
    with pytest.raises(batchfit.BatchFitError, match="makes its own updates"):
        trainer(sizer(None, effective_batch_size=64)).fit(Manual(limit=20), loader())


def test_the_leak_watch_runs_inside():
    class Leaking(Net):
        def on_train_batch_end(self, *_):
            self.val_sizes.append(torch.ones(1 << 18))

    with pytest.warns(batchfit.MemoryLeakWarning, match="grows by 1(.0\\d)? MiB per step"):
        trainer(sizer(10), max_epochs=25).fit(Leaking(), loader())


def test_a_step_may_use_the_trainer_and_what_a_callback_sets(tmp_path):
    class Annealing(pl.Callback):
        def on_train_epoch_start(self, trainer, module):
            module.beta = trainer.current_epoch

    class Counted(Net):
        def validation_step(self, batch, batch_idx):
            assert len(self.trainer.val_dataloaders) == self.trainer.num_val_batches[0]
            assert self.trainer.checkpoint_callback.save_top_k > self.beta - 1
            Path(self.logger.log_dir, f"samples{len(batch[0])}.txt").write_text("")

    observed = {"logger": pl.loggers.CSVLogger(tmp_path), "enable_checkpointing": True, "max_epochs": 1}
    trainer(sizer(), Annealing(), **observed).fit(Counted(), *passed(10))
    assert [each.name for each in tmp_path.rglob("*.txt")] == ["samples40.txt"]

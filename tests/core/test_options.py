import dataclasses
import inspect
import pydoc
import subprocess
import sys

import numpy as np
import pytest

import batchfit
from batchfit._core.units import parse_bytes
from batchfit._trial import host_memory
from tools import editor_stubs


def never(size):
    pytest.fail("a trial ran")


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [("24GiB", 24 << 30), ("16 gb", 16 * 10**9), (" 1.5 G ", 15 * 10**8), ("80%", 80_000), (2e9, 2 * 10**9)],
)
def test_amounts_of_memory(text, nbytes):
    assert parse_bytes(text, total=100_000) == nbytes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_batchsize": 8}, "no option 'max_batchsize'. Did you mean 'max_batch_size'"),
        ({"patience": 8}, r"no option 'patience'\. help\(\) lists those that it has\.$"),
        *(({name: 8}, f"no option '{name}': batchfit finds it") for name in ("batchsize", "train_batch_size")),
        ({"warmup_steps": 8}, "cannot warm up"),
        ({"mode": "fast"}, "mode='fast' is not known. Use one of 'auto', 'binsearch', 'power'"),
        ({"margin": 10}, "margin=10 is not a fraction"),
        ({"min_batch_size": 0}, "min_batch_size=0 is not a count"),
        ({"max_batch_size": True}, "max_batch_size=True is not a count"),
        ({"min_batch_size": 9, "max_batch_size": 8}, "max_batch_size=8 is below min_batch_size=9"),
        ({"memory_limit": "lots"}, "memory_limit='lots' is not an amount"),
        ({"memory_limit": 24}, "unit is probably missing"),
        ({"memory_limit": "120%"}, "between 0 and 100%"),
        ({"lr_scaling": lambda ratio: None}, "must return a positive number"),
        ({"mode": "power", "multiple_of": 3}, "No batch size .* multiple of 3 .* power of two"),
        ({"loss_fn": print}, "loss_fn= has no meaning for a step function"),
    ],
)
def test_bad_options_are_refused_before_any_trial(options, message):
    with pytest.raises(batchfit.BatchFitError, match=message):
        batchfit.find_max_batch(never, state=(), **options)


def test_whole_numbers_of_any_type_are_counts():
    result = batchfit.find_max_batch(lambda size: None, state=(), max_batch_size=1e2, multiple_of=np.int64(8))
    assert type(result.batch_size) is int
    assert result.batch_size == 96


def test_every_way_in_shows_the_same_options_and_defaults():
    from batchfit import keras, keras_tuner, lightning

    call = inspect.signature(batchfit.find_max_batch).parameters
    shared = list(call)[list(call).index("mode") :]
    assert {"memory_limit", "objective", "lr_scaling", "verbose"} < set(shared)
    for way in (keras.BatchFit, keras_tuner.BatchFitHyperModel, lightning.BatchFit, lightning.Tuner.scale_batch_size):
        defaults = {name: each.default for name, each in inspect.signature(way).parameters.items()}
        expected = {name: call[name].default for name in shared if name != "training"}
        growth = {"objective": "auto", "min_steps_per_epoch": None}
        if way is lightning.Tuner.scale_batch_size:
            growth = {"objective": "memory", "min_steps_per_epoch": 16}
        assert defaults.items() >= (expected | growth | {"warmup_steps": "auto"}).items()
        assert "training" not in defaults


def test_no_framework_is_imported_even_by_a_search():
    code = """
import sys, batchfit, batchfit._plugin
assert batchfit._plugin.callbacks() == [] and "numpy" not in sys.modules
[getattr(batchfit, name) for name in batchfit.__all__]
batchfit.find_max_batch(lambda size: None, state=(), max_batch_size=4)
assert not {"torch", "tensorflow", "jax", "keras", "lightning", "matplotlib"} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr == ""


@pytest.mark.parametrize(
    ("membership", "folder", "files"),
    [
        ("0::/pod/job", "pod", ("memory.max", "memory.current", "")),
        ("4:memory:/docker/abc", "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")),
    ],
)
def test_a_cgroup_limit_is_found_above_the_process_and_its_cache_counts_as_free(tmp_path, membership, folder, files):
    (tmp_path / "membership").write_text(f"3:cpu:/\n{membership}\n")
    (group := tmp_path / folder).mkdir()
    (group / files[0]).write_text("1000\n")
    (group / files[1]).write_text("700\n")
    (group / "memory.stat").write_text(f"{files[2]}inactive_file 100\n{files[2]}active_file 200\n")
    assert list(host_memory.cgroup_limits(tmp_path / "membership", tmp_path)) == [(1000, 400)]


@pytest.mark.parametrize("module", editor_stubs.MODULES)
def test_the_stubs_for_editors_are_up_to_date(module):
    assert editor_stubs.path_of(module, ".pyi").read_text() == editor_stubs.stub_of(module), "run `make stubs`"


def test_help_gives_the_meaning_of_every_keyword():
    from batchfit import keras, keras_tuner, lightning

    classes = (keras.BatchFit, keras_tuner.BatchFitHyperModel, lightning.BatchFit)
    for way in (batchfit.find_max_batch, lightning.Tuner.scale_batch_size, *(kind.__init__ for kind in classes)):
        shown = pydoc.render_doc(way)
        assert "margin: float = 0.1" in shown
        assert [name for name in inspect.signature(way).parameters if f"  {name}: " not in shown] in ([], ["self"])


@pytest.mark.parametrize("name", ["Result", "Trial", "Report", "Finding", "TensorInfo"])
def test_public_classes_document_their_fields(name):
    kind = getattr(batchfit, name)
    assert [field.name for field in dataclasses.fields(kind) if f"  {field.name}: " not in kind.__doc__] == []


def test_what_users_meet_is_exported():
    assert type(batchfit.watch()) is batchfit.Watcher
    with pytest.raises(batchfit.InputError):
        batchfit.find_max_batch(never, state=(), margin=2)

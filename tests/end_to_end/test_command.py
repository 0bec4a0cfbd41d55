"""The command, on scripts that do not know of batchfit. Each has 960 samples, in batches of 48."""

import json
import re

import pytest

from tools.processes import ROOT, run_module, torchrun

SCRIPTS = ROOT / "tests" / "daily_use" / "scripts"
TRAINERS = ["keras", "lightning", "transformers"]
GROWN = ("--objective", "memory", "--max-batch-size", "96", "--min-steps-per-epoch", "1")


def updates_in(printed):
    return [json.loads(facts)["updates"] for facts in re.findall("TRAINED (.*)", printed)]


@pytest.mark.parametrize("trainer", TRAINERS)
def test_an_unedited_script_trains_with_the_options(trainer):
    printed = run_module("batchfit", *GROWN, SCRIPTS / f"with_{trainer}.py", KERAS_BACKEND="jax").stdout
    assert "batchfit: batch size 96" in printed
    assert updates_in(printed) == [10]
    assert trainer != "keras" or '"backend": "torch"' in printed


@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_dry_run_reports_and_does_not_train(trainer):
    options = ("--dry-run", "--effective-batch-size", "keep")
    printed = run_module("batchfit", *options, SCRIPTS / f"with_{trainer}.py").stdout
    assert "batchfit: batch size 48" in printed
    assert "activations" in printed
    assert updates_in(printed) == []


def test_the_ranks_that_lightning_starts_get_the_options():
    printed = run_module("batchfit", *GROWN, SCRIPTS / "with_lightning.py", 2).stdout
    assert updates_in(printed) == [5, 5]


def test_a_dry_run_ends_the_ranks_that_lightning_starts():
    printed = run_module("batchfit", "--dry-run", SCRIPTS / "with_lightning.py", 2).stdout
    assert (printed.count("nothing was trained"), updates_in(printed)) == (1, [])


def test_under_torchrun_and_again_from_memory():
    first, again = (torchrun("batchfit", *GROWN, SCRIPTS / "with_transformers.py").stdout for _ in range(2))
    assert updates_in(first) == updates_in(again) == [5, 5]
    assert ("remembered" in first, "remembered" in again) == (False, True)

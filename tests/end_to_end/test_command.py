"""The command, on scripts that do not know of batchfit. Each has 960 samples, in batches of 48."""

import json
import re
from pathlib import Path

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


CAREFUL_SCRIPT = """
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from lightning.pytorch.cli import LightningCLI

class Module(LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 1)
    def training_step(self, x):
        return self.net(x).square().mean()
    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.rand(96, 4), 48)
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

logger = {"class_path": "CSVLogger", "init_args": {"save_dir": "work", "name": "", "version": "first"}}
if __name__ == "__main__":
    try:
        LightningCLI(Module, trainer_defaults={"logger": logger, "callbacks": [OnExceptionCheckpoint("work")]})
    finally:
        open("work/model.pt", "w").close()
"""


@pytest.mark.parametrize(("options", "status"), [((), 0), (("--memory-limit", "1KiB", "--min-batch-size", "48"), 1)])
def test_a_dry_run_leaves_the_files_of_an_earlier_run(options, status):
    Path("train.py").write_text(CAREFUL_SCRIPT)
    Path("work/first").mkdir(parents=True)
    earlier = [Path("work", name) for name in ("first/metrics.csv", "model.pt")]
    for path in earlier:
        path.write_text("days of work")
    job = run_module("batchfit", "--dry-run", *options, "train.py", "fit", check=False)
    assert (job.returncode, ("NothingFitsError" in job.stderr) == bool(status)) == (status, True)
    files = (path for path in Path("work").rglob("*") if path.is_file())
    assert {path: path.read_text() for path in files} == dict.fromkeys(earlier, "days of work")


LAUNCHER = """
import multiprocessing, os, runpy, subprocess, sys

if __name__ == "__main__":
    how, script = sys.argv[1:]
    subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])  # it holds the command's output open
    try:
        if how == "here":
            runpy.run_path(script)
        elif how == "subprocess":
            subprocess.run([sys.executable, script], env={**os.environ, "PYTHONPATH": "."}, capture_output=True)
        elif how == "command":
            subprocess.run(f"{sys.executable} -m batchfit {script}; touch model.pt", shell=True)
        else:
            multiprocessing.get_context(how).Pool(1).apply(runpy.run_path, [script])
    finally:
        open("model.pt", "w").close()
"""


@pytest.mark.parametrize("how", ["here", "subprocess", "command", "spawn", "fork"])
def test_a_dry_run_ends_all_of_the_scripts_processes(how):
    Path("launch.py").write_text(LAUNCHER)
    printed = run_module("batchfit", "--dry-run", "launch.py", how, SCRIPTS / "with_keras.py").stdout
    assert (printed.count("nothing was trained"), updates_in(printed), Path("model.pt").exists()) == (1, [], False)


def test_a_dry_run_ends_the_ranks_that_lightning_spawns():
    Path("train.py").write_text(CAREFUL_SCRIPT)
    Path("work").mkdir()
    spawning = ("--trainer.strategy=ddp_spawn", "--trainer.devices=2", "--trainer.accelerator=cpu")
    printed = run_module("batchfit", "--dry-run", "train.py", "fit", *spawning).stdout
    assert (printed.count("nothing was trained"), list(Path("work").iterdir())) == (1, [])

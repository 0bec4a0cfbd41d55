"""Builds the release, installs it beside one framework at a time, and runs that framework's README example."""

import subprocess
import sys
import tempfile
import venv
from pathlib import Path

from tools.pages import examples_in
from tools.processes import ROOT

#: Extras, a word that picks the example, what must not be installed, and an integration that is therefore missing.
ENVIRONMENTS = [
    ("keras,tensorflow", "batchfit.keras", "torch", "lightning"),
    ("torch", "find_max_batch", "tensorflow", "keras"),
    ("pytorch-lightning", "batchfit.lightning", "lightning", "keras_tuner"),
    ("transformers", "batchfit.transformers", "lightning", "keras"),
]


def check(folder, wheel, extras, word, absent, missing):
    venv.create(folder, with_pip=True)
    example = next(each for each in examples_in("README.md") if word in each)
    example = example.replace("lightning.pytorch", "pytorch_lightning")

    def python(*arguments, succeeds=True):
        job = subprocess.run([folder / "bin/python", *arguments], cwd=folder, capture_output=True, text=True)
        assert (job.returncode == 0) is succeeds, f"{arguments}\n{job.stdout}\n{job.stderr}"
        return job.stdout + job.stderr

    for source in (wheel.as_uri(), f"git+file://localhost{ROOT}"):
        python("-m", "pip", "install", "--constraint", ROOT / "constraints.txt", f"batchfit[{extras}] @ {source}")
        assert "batchfit: batch size" in python("-c", example)
        for file in ("py.typed", "lightning.pyi", "_api/find.pyi"):
            python("-c", f"from importlib.resources import files; assert (files('batchfit') / {file!r}).is_file()")
        python("-c", f"import {absent}", succeeds=False)
        assert "pip install" in python("-c", f"import batchfit.{missing}", succeeds=False).splitlines()[-1]
        python("-m", "pip", "uninstall", "--yes", "batchfit")
        print(f"ok: [{extras}] from {source}", flush=True)


if __name__ == "__main__":
    # The wheel is built from the sdist, so this checks both.
    subprocess.run(
        [sys.executable, "-m", "build", "--outdir", ROOT / "dist", ROOT], check=True, stdout=subprocess.DEVNULL
    )
    newest = max((ROOT / "dist").glob("*.whl"), key=lambda each: each.stat().st_mtime)
    for environment in ENVIRONMENTS:
        with tempfile.TemporaryDirectory() as outside:
            check(Path(outside), newest, *environment)

"""Builds the release, installs it beside one framework at a time, and runs that framework's README example."""

import functools
import os
import re
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

from tools.pages import examples_in
from tools.processes import ROOT

#: Extras, a word that picks the README's example, what must not be installed, an integration that is therefore
#: missing, and a script for the command.
ENVIRONMENTS = [
    ("keras,tensorflow", "batchfit.keras", "torch", "lightning", "with_keras.py"),
    ("torch", "find_max_batch", "tensorflow", "keras", None),
    ("pytorch-lightning", "batchfit.lightning", "lightning", "keras_tuner", "with_lightning.py"),
    ("transformers", "batchfit.transformers", "lightning", "keras", "with_transformers.py"),
]


def check(folder, wheel, extras, word, absent, missing, script):
    venv.create(folder, with_pip=True)
    example = next(each for each in examples_in("README.md") if word in each)
    example = example.replace("lightning.pytorch", "pytorch_lightning")

    def run(program, *arguments, succeeds=True):
        environment = os.environ | {"BATCHFIT_CACHE": str(folder / "answers")}
        job = subprocess.run(
            [folder / "bin" / program, *arguments], cwd=folder, env=environment, capture_output=True, text=True
        )
        assert (job.returncode == 0) is succeeds, f"{arguments}\n{job.stdout}\n{job.stderr}"
        return job.stdout + job.stderr

    python = functools.partial(run, "python")
    if script:
        source = (ROOT / "tests/daily_use/scripts" / script).read_text()
        source = source.replace("lightning.pytorch", "pytorch_lightning").replace('"torch"', '"tensorflow"')
        (folder / "train.py").write_text(source)

    for source in (wheel.as_uri(), f"git+file://localhost{ROOT}"):
        options = ("--no-compile", "--constraint", ROOT / "constraints.txt")
        python("-m", "pip", "install", *options, f"batchfit[{extras}] @ {source}")
        assert "batchfit: batch size" in python("-c", example)
        if script:
            assert re.search("batchfit: batch size.*TRAINED", run("batchfit", "train.py"), re.DOTALL)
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

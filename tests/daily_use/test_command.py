"""The command as a launcher. `tests/end_to_end/test_command.py` has it with the trainers."""

import json
import signal
from pathlib import Path

import pytest

from batchfit import InputError
from batchfit.__main__ import _OPTIONS
from batchfit._core.options import Options
from tests.lightning.modules import trainer
from tools.processes import run_module


def run(source, *arguments, before=()):
    Path("project").mkdir(exist_ok=True)
    Path("project/train.py").write_text(source)
    Path("project/helper.py").write_text("NAME = 'helper'")
    return run_module("batchfit", *before, "project/train.py", *arguments, check=False)


def test_the_script_sees_itself_as_python_would_run_it():
    job = run(
        "import json, pickle, sys, helper\n"
        "class Own: pass\n"
        "heavy = sorted({'numpy', 'torch', 'keras', 'lightning', 'transformers'} & set(sys.modules))\n"
        "print(json.dumps([__name__, sys.argv, helper.NAME, heavy, type(pickle.loads(pickle.dumps(Own()))) is Own]))",
        *("--dry-run", "--help", "-m", "--", "a b"),
    )
    arguments = ["project/train.py", "--dry-run", "--help", "-m", "--", "a b"]
    assert json.loads(job.stdout) == ["__main__", arguments, "helper", [], True]


@pytest.mark.parametrize(
    ("source", "status"),
    [
        ("raise SystemExit(7)", 7),
        ("1 / 0", 1),
        ("import signal; signal.raise_signal(signal.SIGINT)", -signal.SIGINT),
        ("import sys; sys.exit()", 0),
    ],
)
def test_the_exit_status_is_the_scripts(source, status):
    assert run(source).returncode == status


@pytest.mark.parametrize(("before", "status"), [((), 0), (("--dry-run",), 1)])
def test_a_script_without_a_fit_is_reported(before, status):
    job = run("pass", before=before)
    assert (job.returncode, "nothing was sized" in job.stderr) == (status, True)


def test_a_module_is_run():
    Path("mine.py").write_text("import sys; print(__name__, sys.argv[1:])")
    assert run_module("batchfit", "-m", "mine", "1").stdout == "__main__ ['1']\n"


@pytest.mark.parametrize(
    ("before", "said"),
    [(("--objective", "fast"), "'quality', 'memory'"), (("--memory-limit", "lots"), "lots"), (("--size",), "--size")],
)
def test_a_bad_option_stops_before_the_script(before, said):
    job = run("print('ran')", before=before)
    assert (job.returncode, job.stdout, said in job.stderr) == (2, "", True)


def test_the_help_has_every_option_that_a_shell_can_give():
    printed = run_module("batchfit", "--help").stdout
    assert vars(Options()).keys() - _OPTIONS.keys() == {"training", "split_batch", "state"}
    assert [name for name in _OPTIONS if f"--{name.replace('_', '-')}" not in printed] == []


def test_a_value_of_the_variable_that_means_nothing_is_an_error(monkeypatch):
    monkeypatch.setenv("BATCHFIT", "keep")
    with pytest.raises(InputError, match=r"BATCHFIT=keep means nothing.* 1, true"):
        trainer()
    monkeypatch.setenv("BATCHFIT", "off")
    assert trainer().callbacks == []


def test_the_scripts_file_is_absolute_and_its_classes_outlive_it():
    job = run(
        "import atexit, pickle\nclass Own: pass\natexit.register(lambda: print(__file__, bool(pickle.dumps(Own()))))"
    )
    assert job.stdout == f"{Path('project/train.py').absolute()} True\n"


def test_a_dry_run_ends_a_process_that_the_script_did_not_wait_for():
    job = run("import subprocess; subprocess.Popen('sleep 5; echo trained', shell=True)", before=["--dry-run"])
    assert (job.returncode, job.stdout) == (1, "")


def test_a_dry_run_keeps_the_users_own_sitecustomize():
    Path("sitecustomize.py").write_text("print('customized')")
    start = "subprocess.run([sys.executable, '-c', ''], env={**os.environ, 'PYTHONPATH': os.getcwd()})"
    assert run(f"import os, subprocess, sys; {start}", before=["--dry-run"]).stdout == "customized\n"

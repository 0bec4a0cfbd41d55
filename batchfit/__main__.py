"""The `batchfit` command. It imports no framework, not even NumPy, before the script has set its environment."""

import argparse
import contextlib
import json
import os
import runpy
import sys
import types
from pathlib import Path

from batchfit import __version__, _dry_run
from batchfit._command import Command, dry_run
from batchfit._core.errors import BatchFitError
from batchfit._core.options import CALLBACK_OPTIONS, meaning_of
from batchfit._patches import Patches

_DESCRIPTION = """\
Run a training script as it is, with batchfit added to each Keras fit(), Lightning Trainer and Hugging Face Trainer.
By default, Keras and Lightning get the largest batch size that costs no accuracy, with the learning rate scaled to it;
the Hugging Face Trainer keeps its recipe, which is made to fit. A fit that has batchfit already is left alone."""
_EXAMPLES = """\
examples:
  batchfit train.py --epochs 3                    everything after the script is the script's own
  batchfit --dry-run train.py                     will it fit, at what size, and where does the memory go?
  batchfit --effective-batch-size keep train.py   change nothing in the recipe, and make it fit
  batchfit --objective memory --memory-limit 20GiB train.py
  torchrun --nproc-per-node 2 -m batchfit train.py"""
#: The options that a shell can give, with what stands for their value in the help. None is a switch.
_OPTIONS = {
    "memory_limit": "SIZE",
    "effective_batch_size": "{keep,N}",
    "objective": "{quality,memory,throughput}",
    "max_batch_size": "N",
    "min_batch_size": "N",
    "multiple_of": "N",
    "min_steps_per_epoch": "N",
    "val_batch_size": "{auto,keep,N}",
    "base_batch_size": "N",
    "lr_scaling": "{auto,linear,sqrt,none}",
    "max_lr_factor": "FACTOR",
    "warmup_steps": "{auto,N}",
    "loss_reduction": "{auto,mean,sum}",
    "mode": "{auto,binsearch,power}",
    "margin": "SHARE",
    "tolerance": "SHARE",
    "steps_per_trial": "N",
    **dict.fromkeys(("recover", "by_length", "remember", "verbose")),
}


def _value_of(text: str) -> object:
    with contextlib.suppress(ValueError):
        return json.loads(text)
    return None if text.lower() == "none" else text


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "batchfit",
        usage="batchfit [options] script.py [its arguments]\n       batchfit [options] -m module [its arguments]",
        description=_DESCRIPTION,
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument(
        "--dry-run", action="store_true", help="Print the first fit's summary and where its memory goes, and exit."
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="Run a module, as `python -m` does.")
    for name, value in _OPTIONS.items():
        flag, meaning = f"--{name.replace('_', '-')}", meaning_of(name).replace("%", "%%")
        if value:
            parser.add_argument(flag, type=_value_of, metavar=value, default=argparse.SUPPRESS, help=meaning)
        else:
            parser.add_argument(flag, action=argparse.BooleanOptionalAction, default=argparse.SUPPRESS, help=meaning)
    parser.add_argument("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def _run(program: list[str], is_module: bool) -> None:
    sys.argv = program
    sys.path[0] = os.getcwd() if is_module else str(Path(program[0]).resolve().parent)
    if is_module:
        runpy.run_module(program[0], run_name="__main__", alter_sys=True)
        return
    # Not `runpy.run_path`, whose `__file__` is relative, and whose `__main__` is gone before the exit handlers run.
    script = sys.modules["__main__"] = types.ModuleType("__main__")
    script.__file__ = os.path.abspath(program[0])
    exec(compile(Path(script.__file__).read_bytes(), script.__file__, "exec"), vars(script))


def main() -> None:
    parser = _parser()
    options = vars(parser.parse_args())
    program, is_module, is_dry_run = options.pop("program"), options.pop("is_module"), options.pop("dry_run")
    if not program:
        parser.error("give the script to run, as in `batchfit train.py`")
    if not (is_module or os.path.isfile(program[0])):
        parser.error(f"there is no file {program[0]!r}. Give a Python script, as in `batchfit train.py`")
    try:
        CALLBACK_OPTIONS.read(options, main)
    except BatchFitError as error:
        parser.error(str(error))
    Command(options, dry_run() or (_dry_run.begin() if is_dry_run else None)).publish()
    patches = Patches(options)
    try:
        _run(program, is_module)
    except SystemExit as ending:
        if ending.code:
            raise
    if not patches.has_seen_a_fit:
        print(
            f"batchfit: {program[0]} ended without a Keras fit(), a Lightning fit() or a Hugging Face train() in this "
            "process, so nothing was sized. For a loop of your own, use batchfit.find_max_batch() or batchfit.Guard.",
            file=sys.stderr,
        )
        sys.exit(is_dry_run)


if __name__ == "__main__":
    main()

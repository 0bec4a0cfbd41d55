"""Runs the GPU tests side by side, and then those that need the whole GPU. Arguments go to pytest."""

import os
import subprocess
import sys

#: Enough for the jobs under their caps, and for the few uncapped runs that they are compared with.
MIB_FOR_A_WORKER = 6500
MOST_TELLING_FIRST = ["tests/gpu/test_real_models.py", "tests/gpu/test_real_card.py", "tests/gpu/test_keras.py"]


def run_tests(marks, *options, **environment):
    command = [sys.executable, "-m", "pytest", "-q", "-m", marks, *options, *MOST_TELLING_FIRST, *sys.argv[1:]]
    return subprocess.run(command, env=os.environ | environment).returncode


def main():
    question = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    workers = max(1, min(os.cpu_count(), int(subprocess.check_output(question).split()[0]) // MIB_FOR_A_WORKER))
    shared = run_tests("gpu and not whole_gpu", f"--numprocesses={workers}", "--maxschedchunk=1")
    alone = run_tests("gpu and whole_gpu")
    sys.exit(pytest_failed(shared) or pytest_failed(alone))


def pytest_failed(status):
    nothing_selected = 5
    return status not in (0, nothing_selected)


if __name__ == "__main__":
    main()

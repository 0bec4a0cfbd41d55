import json

import torch

from tests.end_to_end.test_real_errors import CAPS
from tests.processes import run_module


def assert_one_line_saves_the_run(device):
    def run(way, check=True):
        environment = CAPS if device == "cpu" else {"CUDA_VISIBLE_DEVICES": "0"}
        return run_module("tests.end_to_end.jobs.trainer_job", way, device, f"{way}.pt", check=check, **environment)

    crash = run("crash", check=False).stderr
    assert "can't allocate memory" in crash or "CUDA out of memory" in crash
    facts = json.loads(run("attach").stdout.rpartition("RESULT")[2])
    assert facts["size"] < facts["effective"] == 48
    run("uncapped")
    torch.testing.assert_close(torch.load("attach.pt"), torch.load("uncapped.pt"), rtol=0, atol=1e-4)


def test_lora_crashes_as_written_and_ends_with_one_added_line():
    assert_one_line_saves_the_run("cpu")


def test_two_ranks_under_torchrun():
    launch = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    printed = run_module("torch.distributed.run", *launch, "-m", "tests.end_to_end.jobs.trainer_ranks_job").stdout
    assert "rank 0: 8 x 3 of 48, False" in printed
    assert "rank 1: 8 x 3 of 48, True" in printed

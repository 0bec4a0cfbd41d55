import json

import pytest
import torch

from tests.end_to_end.test_real_errors import CAPS
from tools.processes import run_module

JOBS = ["lora", "contrastive", "one_row"]


def assert_one_line_saves_the_run(job, device):
    def run(way, check=True):
        environment = CAPS if device == "cpu" else {"CUDA_VISIBLE_DEVICES": "0"}
        return run_module(
            "tests.end_to_end.jobs.trainer_job", job, way, device, f"{way}.pt", check=check, **environment
        )

    crash = run("crash", check=False).stderr
    assert "can't allocate memory" in crash or "CUDA out of memory" in crash
    facts = json.loads(run("attach").stdout.rpartition("RESULT")[2])
    assert facts["effective"] == {"lora": 48, "contrastive": 64, "one_row": 1}[job]
    assert (facts["size"] < facts["effective"], facts["is_recomputed"]) == (job == "lora", job != "lora")
    run("uncapped")
    ours, own = torch.load("attach.pt"), torch.load("uncapped.pt")
    torch.testing.assert_close(ours["weights"], own["weights"], rtol=0, atol=1e-4)
    assert (ours["change"] - own["change"]).norm() < 0.01 * own["change"].norm()


@pytest.mark.parametrize("job", JOBS)
def test_a_run_crashes_as_written_and_ends_with_one_added_line(job):
    assert_one_line_saves_the_run(job, "cpu")


def test_two_ranks_under_torchrun():
    launch = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    printed = run_module("torch.distributed.run", *launch, "-m", "tests.end_to_end.jobs.trainer_ranks_job").stdout
    assert "rank 0: 8 x 3 of 48, False" in printed
    assert "rank 1: 8 x 3 of 48, True" in printed

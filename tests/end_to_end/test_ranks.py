"""Jobs on several gloo ranks. A collective gives up after 90 s, and a whole job after 7 minutes."""

import concurrent.futures
import json
import re
import socket
from pathlib import Path

import pytest

from tools.processes import run_module, torchrun

JOBS = "tests.end_to_end.jobs.ranks"


@pytest.mark.parametrize(
    ("job", "ranks"),
    [("call_job", 2), ("lightning_job", 2), ("trainer_job", 2), ("exact_job", 2), ("lengths_job", 2), ("mesh_job", 4)],
)
def test_every_scenario_passes_on_every_rank(job, ranks):
    source = Path(__file__).with_name("jobs").joinpath("ranks", f"{job}.py").read_text()
    expected = {(str(rank), name) for name in re.findall(r"@scenario\ndef (\w+)", source) for rank in range(ranks)}
    printed = torchrun(f"{JOBS}.{job}", ranks=ranks).stdout
    assert set(re.findall(r"rank (\d) passed (\w+)", printed)) == expected != set()


@pytest.mark.parametrize("trainer", ["lightning", "trainer"])
def test_an_error_in_a_sharded_run_stops_all_ranks_and_says_why(trainer):
    job = torchrun(f"{JOBS}.stopping_job", trainer, check=False)
    assert job.returncode != 0
    assert "[rank1]: torch.OutOfMemoryError" in job.stderr
    assert "cannot run a batch again when the model is sharded" in job.stderr
    assert "Timed out" not in job.stderr


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_two_nodes_with_unequal_caps_train_at_the_smaller_ones_size(wrapper):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    # As under every real cap: glibc would keep freed tensors, and the limit would move from step to step.
    steady = {"MALLOC_MMAP_THRESHOLD_": "65536", "OMP_NUM_THREADS": "1"}

    def node(index):
        where = ("--nnodes", 2, "--node-rank", index, "--master-addr", "127.0.0.1", "--master-port", port)
        job = ("--nproc-per-node", 2 - index, "-m", f"{JOBS}.capped_job", wrapper, 400, 150)
        return run_module("torch.distributed.run", *where, *job, **steady).stdout

    with concurrent.futures.ThreadPoolExecutor() as agents:
        printed = "".join(agents.map(node, (0, 1)))
    roomy, _, tight = facts = sorted(
        map(json.loads, re.findall(r"RESULT (\{.*?\})", printed)), key=lambda own: own["rank"]
    )
    assert [own["sharers"] for own in facts] == [2, 2, 1]
    assert {(own["size"], own["effective"], own["steps"]) for own in facts} == {
        (tight["size"], 3 * tight["size"], -(-600 // tight["size"]))
    }
    assert tight["limited_by"] == "memory"
    assert 2 * tight["largest"] < roomy["largest"]
    assert "rank 2 has the least room" in printed


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_the_example_trains_both_ranks_alike(wrapper):
    printed = torchrun(f"{JOBS}.example_job", wrapper).stdout
    first, second = re.findall(r"rank \d took (\d+) steps", printed)
    assert int(first) == int(second) < 2500
    assert printed.count("batchfit: batch size") == 1


def test_keras_data_parallel_on_four_host_devices():
    devices = {"XLA_FLAGS": "--xla_force_host_platform_device_count=4", "KERAS_BACKEND": "jax"}
    assert "passed" in run_module("tests.end_to_end.jobs.data_parallel_job", **devices).stdout

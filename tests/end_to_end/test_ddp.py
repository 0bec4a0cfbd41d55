from pathlib import Path

import pytest

from tools.processes import run_module


@pytest.mark.parametrize(("strategy", "failure"), [("ddp", "forward"), ("ddp_spawn", "backward")])
def test_ranks_agree_on_the_smallest_size_and_only_one_prints(strategy, failure):
    printed = run_module("tests.end_to_end.jobs.ddp_job", strategy, failure).stdout
    assert Path("rank0").read_text() == Path("rank1").read_text()
    assert Path("rank0").read_text().startswith("8 0.04 ")
    assert "effective 16 steps 13" in printed
    assert printed.count("batchfit: batch size 8, limited by memory") == 1


def test_an_unrelated_error_on_one_rank_ends_both():
    job = run_module("tests.end_to_end.jobs.ddp_job", "ddp", "unrelated", check=False)
    assert job.returncode != 0
    assert "ZeroDivisionError: unrelated" in job.stderr


@pytest.mark.parametrize(("way", "runs"), [("loop", 112), ("lightning", 2)])
def test_one_rank_recovers_while_the_other_waits(way, runs):
    printed = run_module("tests.end_to_end.jobs.ddp_recovery_job", way).stdout
    assert all(f"rank {rank}: {runs} runs were exact" in printed for rank in (0, 1))


def test_a_step_with_a_collective_ends_both_ranks_and_says_why():
    job = run_module("tests.end_to_end.jobs.ddp_recovery_job", "collective", check=False)
    assert job.returncode != 0
    assert "OutOfMemoryError\n" in job.stderr
    assert "The step talks to the other ranks" in job.stderr

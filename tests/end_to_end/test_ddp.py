from pathlib import Path

import pytest

from tests.processes import run_module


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

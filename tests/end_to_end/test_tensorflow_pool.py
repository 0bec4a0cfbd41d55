"""Steps that ask TensorFlow's real pool for large blocks."""

import json

import pytest

from tests.end_to_end.test_real_errors import CAPS
from tools.processes import run_module


def test_an_oversized_block_counts_for_what_was_asked_or_the_summary_says_that_it_could_not():
    printed = run_module("tests.end_to_end.jobs.pool_job", **CAPS).stdout
    peaks = json.loads(printed.splitlines()[-1])
    assert peaks["own profiler"] == [150, False]
    assert peaks["user's profiler"] == peaks["no events"] == [pytest.approx(254, abs=3), True]  # the pool's own count
    assert 800 <= peaks["float16"] == peaks["float32"] <= 1000


@pytest.mark.parametrize("mode", ["auto", "power"])
def test_a_step_of_one_block_is_not_handed_the_whole_pool(mode):
    printed = run_module("tests.end_to_end.jobs.one_block_job", mode, **CAPS).stdout
    assert 128 <= int(printed.split()[-1]) <= 192


def test_a_frozen_table_that_is_read_sparsely_takes_no_more_than_one_more_copy():
    printed = run_module(
        "tests.end_to_end.jobs.frozen_table_job",
        KERAS_BACKEND="tensorflow",
        **CAPS | {"TF_CPU_BFC_MEM_LIMIT_IN_MB": "1500"},
    )
    assert float(printed.stdout.split()[-1]) < 2.1

"""Searches on a real CUDA card. The run ends with a table of them."""

import pytest
import torch

from tests.end_to_end.test_real_errors import run
from tests.end_to_end.test_recovery import LIGHTNING_JOBS, assert_every_loss_is_exact, assert_survives
from tests.end_to_end.test_trainer import JOBS as TRAINER_JOBS
from tests.end_to_end.test_trainer import assert_one_line_saves_the_run
from tools.processes import run_module
from tools.rig import real_card


@pytest.mark.gpu
@pytest.mark.parametrize("name", real_card.CASES)
def test_an_answer_trains_from_a_cold_start_and_is_near_the_prediction(name, record_property):
    facts = real_card.measure_apart(name, "cuda")
    record_property("card", (name, facts))
    assert facts["device"] == torch.cuda.get_device_name()
    assert facts["batchfit"]["survives"]
    assert facts["batchfit"]["size"] == pytest.approx(facts["predicted"], rel=0.3)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "job", ["float16", "compiled", "callback", pytest.param("shared", marks=pytest.mark.whole_gpu)]
)
def test_torch(job):
    assert run("torch_job", job, "auto", "cuda")["device"] == torch.cuda.get_device_name()


@pytest.mark.gpu
@pytest.mark.parametrize("job", LIGHTNING_JOBS)
def test_a_run_outlives_the_cards_own_errors(job):
    assert_survives(job, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("job", TRAINER_JOBS)
def test_the_trainer(job):
    if job == "contrastive":
        pytest.importorskip("datasets")
    assert_one_line_saves_the_run(job, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("trainer", ["Guard", "Lightning", "Trainer"])
def test_every_loss_makes_its_own_update(trainer):
    assert_every_loss_is_exact(trainer, "cuda")


@pytest.mark.gpu
def test_a_batch_that_is_cut_by_length_outlives_an_error():
    assert "sorted by length" in run_module("tests.end_to_end.jobs.lengths_job", "cuda").stdout


def test_the_same_code_runs_on_the_simulated_card():
    facts = real_card.measure_apart("Llama", "meta")
    assert facts["batchfit"]["survives"]
    assert facts["Lightning power"]["errors"] == 1
    title, _, header, _, row = real_card.table_of({"Llama": facts}).splitlines()
    assert title.startswith("a simulated card, held to 8 GiB")
    assert header == "| job | predicted | batchfit | Lightning power |"
    assert row.startswith(f"| Llama | {facts['predicted']} | {facts['predicted']}, 0 errors")

"""Models from other libraries, the most telling first. Each also runs at a tiny size on a CPU."""

import importlib.util

import pytest

from tools.processes import run_module

DEVICES = [pytest.param("cuda", marks=pytest.mark.gpu), "cpu"]
SHARING_THE_GPU = [
    "llama_with_lora",
    "resnet_50",
    "vit_with_cuda_graphs",
    "vit_compiled",
    "gpt2",
    "faster_rcnn",
    "nccl",
    "vit",
]
ALONE = [pytest.param(job, marks=pytest.mark.whole_gpu) for job in ("index_limits", "host_memory")]


def verdict_of(module, *arguments, **environment):
    printed = run_module(f"tests.gpu.{module}", *arguments, **environment).stdout
    verdict = printed.partition("VERDICT ")[2].partition("\n")[0]
    assert "limited by" in verdict
    return verdict


@pytest.mark.parametrize("device", DEVICES)
def test_keras_resnet_50_on_jax(device, record_property):
    if device == "cuda" and not importlib.util.find_spec("jax"):
        pytest.skip("JAX is not installed")
    record_property("verdict", verdict_of("keras_resnet", device, KERAS_BACKEND="jax"))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("job", [*SHARING_THE_GPU, *ALONE])
def test_torch(job, device, record_property):
    record_property("verdict", verdict_of("real_models", job, device))

"""torchvision and timm, also beside torch's CPU build, with which PyPI's torchvision cannot load its kernels.

The Makefile keeps the two off the path, since transformers would import them and fail. Here the two kernels that
torchvision needs are given in Python.
"""

import importlib.util
import sys
from pathlib import Path

import torch

_HAS_KERNELS = importlib.util.find_spec("torchvision") is not None
if not _HAS_KERNELS:
    sys.path.append(str(Path(sys.prefix, "vision")))
    for name in ("nms", "qnms"):
        torch.library.define(f"torchvision::{name}", "(Tensor boxes, Tensor scores, float threshold) -> Tensor")

import timm  # noqa: E402
import torchvision  # noqa: E402

__all__ = ["timm", "torchvision"]


def _suppress(boxes, scores, threshold):
    kept, overlaps = [], torchvision.ops.box_iou(boxes, boxes)
    for index in scores.argsort(descending=True).tolist():
        if not overlaps[index, kept].gt(threshold).any():
            kept.append(index)
    return torch.tensor(kept, dtype=torch.long)


if not _HAS_KERNELS:
    # Without its kernels, torchvision's `roi_align` turns to a Python version by itself.
    torchvision.ops.boxes.nms = _suppress

"""Draws the manual's picture: a search for the speed benchmark's ResNet."""

import torch

import batchfit
from benchmarks.speed import resnet

if __name__ == "__main__":
    model, *row = resnet()
    sample = [each[None] for each in row]
    result = batchfit.find_max_batch(model, sample=sample, loss_fn=torch.nn.CrossEntropyLoss(), memory_limit="256MiB")
    result.plot().figure.savefig("docs/search.png", dpi=100)

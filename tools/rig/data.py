"""Samplers, data and models whose memory or meaning depends on more than a batch's shape."""

import numpy as np
import torch
from torch import nn
from torch.utils.data import Sampler, TensorDataset

CLASSES = 40


def labelled(rows=1600, classes=CLASSES, width=4):
    generator = torch.Generator().manual_seed(0)
    labels = torch.randperm(rows, generator=generator) % classes
    return TensorDataset(torch.randn(rows, width, generator=generator), labels)


class FourOfEachClass(Sampler):
    """Yields single rows, laid out so that each run of `size` has four rows for each of its classes."""

    def __init__(self, labels, size):
        self.rows_of = [np.flatnonzero(labels == label) for label in range(CLASSES)]
        self.shape, self.length, self.random = (size // 4, 4), len(labels), np.random.default_rng(0)

    def __len__(self):
        return self.length

    def __iter__(self):
        for _ in range(self.length // (self.shape[0] * 4)):
            for label in self.random.choice(CLASSES, self.shape[0], replace=False):
                yield from self.random.choice(self.rows_of[label], 4, replace=False).tolist()


class FourOfEachClassWithItsSize(FourOfEachClass):
    def __init__(self, labels, size):
        super().__init__(labels, size)
        self.batch_size = size


def has_four_of_each_class(labels):
    return set(labels.unique(return_counts=True)[1].tolist()) == {4}


def triplet_loss(embeddings, labels):
    """Its memory follows the number of valid triplets, which is 0 where all rows are alike."""
    same = labels[:, None] == labels
    anchors, positives = torch.where(same & ~torch.eye(len(labels), dtype=torch.bool))
    pairs, negatives = torch.where(~same[anchors])
    distances = torch.cdist(embeddings, embeddings)
    margins = distances[anchors[pairs], positives[pairs]] - distances[anchors[pairs], negatives]
    return margins.relu().sum() + 0 * embeddings.sum()


def graphs(count=640):
    """Node features of graphs of 10 to 30 nodes, and one of 400."""
    sizes = np.random.default_rng(0).integers(10, 31, count)
    sizes[count // 3] = 400
    return [torch.ones(int(nodes), 4) for nodes in sizes]


def packed(rows):
    return torch.cat(rows), torch.tensor([len(row) for row in rows])


def node_net():
    return nn.Sequential(nn.Linear(4, 256), nn.ReLU(), nn.Linear(256, 1))

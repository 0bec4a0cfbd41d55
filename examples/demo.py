"""Sizes a run for 300 MiB of memory, and then outlives a real out-of-memory error in the middle of it."""

import sys
import warnings

import psutil
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import batchfit

MEMORY = 300 << 20
device = "cuda" if torch.cuda.is_available() else "cpu"


def act_like_a_small_card() -> None:
    """From here on, the allocator refuses what would go past `MEMORY`."""
    if device == "cuda":
        torch.cuda.set_per_process_memory_fraction(MEMORY / torch.cuda.get_device_properties(0).total_memory)
    elif sys.platform == "linux":
        process = psutil.Process()
        process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + MEMORY, psutil.RLIM_INFINITY))
    else:
        sys.exit("The demo caps its own memory, which takes Linux or a CUDA card. The README's examples run anywhere.")


def compute_loss(model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
    signals, labels = (column.to(device) for column in batch)
    return nn.functional.cross_entropy(model(signals).mean(1), labels)


def new_run() -> tuple[nn.Module, torch.optim.Optimizer]:
    model = nn.Sequential(nn.Linear(4, 128), nn.GELU(), nn.Linear(128, 128), nn.GELU(), nn.Linear(128, 10)).to(device)
    return model, torch.optim.Adam(model.parameters(), lr=1e-2)


# Ten classes of noisy signals, each with an offset of its own.
torch.manual_seed(0)
labels = torch.randint(10, (6000,))
signals = torch.randn(6000, 256, 4) + torch.randn(10, 1, 4)[labels]
loader = DataLoader(TensorDataset(signals, labels), batch_size=2048, shuffle=True)

# torch loads much of itself during a first step, which should not count against the cap.
spare_model, spare_optimizer = new_run()
compute_loss(spare_model, [signals[:64], labels[:64]]).backward()
spare_optimizer.step()
act_like_a_small_card()

print("1. The recipe asks for batches of 2,048. What fits in 300 MiB?\n")
model, optimizer = new_run()
result = batchfit.find_max_batch(model, loader, optimizer=optimizer, compute_loss=compute_loss)
batchfit.scale_learning_rate(optimizer, result)

print("\n2. One epoch at that size. From step 5 to step 7, something else takes half of the memory.\n")
warnings.showwarning = lambda message, *_: print(f"  warning: {message}")
guard, rows_trained = batchfit.Guard(model, compute_loss), 0
for step, batch in enumerate(batchfit.rebatch(loader, result)):
    if step in (5, 8):
        neighbour = torch.empty(MEMORY // 2 if step == 5 else 0, dtype=torch.uint8, device=device)
    loss = guard.backward(batch)
    optimizer.step()
    optimizer.zero_grad()
    rows_trained += len(batch[0])
    if step % 3 == 0:
        print(f"  step {step:>2}: loss {loss.item():.2f}")

print(f"\nRows trained: {rows_trained:,} of {len(labels):,}. Out-of-memory errors survived: {len(guard.recoveries)}.")

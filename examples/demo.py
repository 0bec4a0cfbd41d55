"""In 300 MiB of memory: sizes a run, survives a real out-of-memory error in it, and fits a contrastive batch."""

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
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(MEMORY / torch.cuda.get_device_properties(0).total_memory)
    elif sys.platform == "linux":
        process = psutil.Process()
        process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + MEMORY, psutil.RLIM_INFINITY))
    else:
        sys.exit("The demo caps its own memory, which takes Linux or a CUDA card. The README's examples run anywhere.")


def compute_loss(model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
    signals, labels = (column.to(device) for column in batch)
    return nn.functional.cross_entropy(model(signals).mean(1), labels)


def contrastive_loss(model: nn.Module, pairs: list[torch.Tensor]) -> torch.Tensor:
    """Every other pair of the batch is a negative, so gradient accumulation would compute another loss."""
    left, right = (model(side.to(device)).mean(1) for side in pairs)
    return nn.functional.cross_entropy(left @ right.T, torch.arange(len(left), device=device))


def gradient_of(model: nn.Module) -> torch.Tensor:
    gradient = torch.cat([weight.grad.flatten() for weight in model.parameters()])
    model.zero_grad()
    return gradient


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

# For part 3: the gradient of 512 pairs, while there is still room for it.
encoder, pairs = new_run()[0], [signals[:512], signals[:512] + torch.randn(512, 256, 4)]
contrastive_loss(encoder, pairs).backward()
uncapped = gradient_of(encoder)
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

print("\n3. A contrastive batch of 512 pairs, which does not fit, and whose loss cannot be split.\n")
guard = batchfit.Guard(encoder, contrastive_loss)
guard.backward(pairs)
distance = (gradient_of(encoder) - uncapped).norm() / uncapped.norm()
print(f"\nThe batch was {guard.recoveries[0].way}. Its gradient differs from the uncapped one by {distance:.0e}.")
sys.exit(bool(distance > 1e-4))

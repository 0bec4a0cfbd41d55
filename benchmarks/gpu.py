"""batchfit and Lightning's finder on a real CUDA card, beside the simulated card's prediction."""

import argparse
import sys

import torch

from benchmarks import harness
from tools.rig import real_card


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulated", action="store_true", help="run on the model of the allocator, with no card")
    device = "meta" if parser.parse_args().simulated else "cuda"
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit("torch sees no CUDA card.")
    harness.print_machine()
    rows = {}
    for name in real_card.CASES:
        print(f"{name} ...", file=sys.stderr)
        rows[name] = real_card.measure_apart(name, device, thorough=True)
    print(real_card.table_of(rows))
    if not all(facts["batchfit"]["survives"] for facts in rows.values()):
        sys.exit("An answer of batchfit's ran out of memory.")


if __name__ == "__main__":
    main()

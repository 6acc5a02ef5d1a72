"""`python -m benchmarks.training.gradient_hazards [SEED...]`: hazards of the backward pass.

Each must be named with its cause, module and line. Real PyTorch must show the harm, and show it
gone with the remedy. Its healthy twin must pass, with no error and no warning.
"""

import sys

import torch

from benchmarks.training import more_gradient_hazards
from tests.diagnose import planted
from tests.diagnose.real_steps import judged

HAZARDS = planted.HAZARDS | more_gradient_hazards.HAZARDS


def main(seeds: list[int]) -> None:
    torch.set_num_threads(1)
    print("| Hazard | dtype | Finding | PyTorch's error | With the remedy | Faults |")
    print("|---|---|---|--:|--:|---|")
    met = 0
    for seed in seeds:
        for title, hazard in HAZARDS.items():
            found = judged(hazard, seed)
            code = found.finding.code if found.finding else ""
            after = "" if found.remedied_error is None else f"{found.remedied_error:.1g}"
            cells = title, hazard.dtype, code, f"{found.real_error:.2g}", after
            print(f"| {' | '.join(cells)} | {'; '.join(found.faults)} |", flush=True)
            met += not found.faults
    print(f"\n{met} of {len(seeds) * len(HAZARDS)} meet every condition.")


if __name__ == "__main__":
    main([int(seed) for seed in sys.argv[1:]] or [0])

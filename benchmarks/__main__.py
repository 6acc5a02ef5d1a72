"""`python -m benchmarks [PART...]`: each ratio is the peer's time over ours."""

import sys
from importlib import import_module

PARTS = (
    "kernels",
    "passes",
    "commands",
    "prediction",
    "cluster",
    "training.speed",
    "training.step_speed",
    "startup",
    "peers",
    "hls",
    "devices",
)

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        for row in import_module(f"benchmarks.{part}").rows():
            print(row, flush=True)

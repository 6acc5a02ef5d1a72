"""Records what this machine's kernels keep. It needs only PyTorch and NumPy.

Usage: python -m benchmarks.hardware.measure cpu|cuda FILE.json
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch

from benchmarks.hardware import accumulators, probes
from benchmarks.hardware.kernels import FLOATS, KERNELS, real_digits
from benchmarks.hardware.networks import DESIGNS, Network, fingerprint

Record = dict[str, Any]


def measure_networks(device: str) -> Record:
    kernels = FLOATS if device == "cpu" else KERNELS
    record = {}
    for name, design in DESIGNS.items():
        network = Network(design)
        record[name] = {
            "fingerprint": fingerprint(network.inputs, *network.weights().values()),
            "digits": {label: real_digits(network, k, device) for label, k in kernels.items()},
        }
    return record


def measure_sums(device: str) -> list[Record]:
    rows = []
    for name, signs, fan_in in accumulators.cases():
        pair = accumulators.operands(name, signs, fan_in)
        row = {"kernel": name, "signs": signs, "fan_in": fan_in}
        for key, side in (("small", accumulators.SIDE), ("large", accumulators.FULL_SIDE)):
            block = accumulators.measured_block(name, pair, side, device)
            row[key] = accumulators.block_digits(block, pair)
            row[f"{key}_values"] = block[0].tolist()  # to compare bit for bit
        rows.append({**row, "fingerprint": fingerprint(pair.numpy())})
    return rows


def measure(device: str) -> Record:
    record = {"torch": torch.__version__, "networks": measure_networks(device)}
    if device == "cpu":
        return {"hardware": f"CPU with {torch.backends.cpu.get_cpu_capability()}", **record}
    return {
        "hardware": torch.cuda.get_device_name(device),
        **record,
        "sums": measure_sums(device),
        "tf32": {
            route: {side: probes.tf32_conversion(route, side, device) for side in probes.SIDES}
            for route in probes.ROUTES
        },
        "bits": {
            name: probes.accumulator_bits(accumulator, device)
            for name, accumulator in accumulators.ACCUMULATORS.items()
        },
    }


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    Path(sys.argv[2]).write_text(json.dumps(measure(sys.argv[1]), indent=1) + "\n")

"""Matrix units against MMA-Sim, on hard inputs and for speed, and what they cost a whole network.

Usage: python -m benchmarks.devices
"""

import time
from collections.abc import Iterator
from itertools import product

import numpy as np
import torch
from mmasim import nv_ptx

import nnprec
from benchmarks.models import fetch
from benchmarks.passes import threads
from benchmarks.timing import Row, Work
from nnprec.numerics.formats import parse_format
from nnprec.numerics.unit_product import Factor, unit_product
from nnprec.precision.devices import DEVICES
from tests.numerics.unit_oracle import HARD, TYPES, hard_values

PTX = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}  # the others end in their name
TERMS = (1, 37, 64, 1024)


def instruction(device: str, operands: str, sums: str):
    """MMA-Sim chains it along a longer sum."""
    x, d = PTX.get(operands, operands.split("_")[-1].removesuffix("fn")), PTX[sums]
    k = {"tf32": 8, "f16": 16, "bf16": 16}.get(x, 32)
    if device == "h100":
        return nv_ptx.WGMMA("Hopper", f"m64n8k{k}.{d}.{x}.{x}")
    if device == "b200":
        kind = {8: "tf32", 16: "f16", 32: "f8f6f4"}[k]
        return nv_ptx.TCGen05MMA("Blackwell", f"m64n8k{k}.kind::{kind}.{d}.{x}.{x}")
    architecture, shape = {
        "v100": ("Volta", "m8n8k4"),
        "t4": ("Turing", "m16n8k8"),
        "a100": ("Ampere", f"m16n8k{k}"),
        "ada": ("Ada Lovelace", f"m16n8k{k}"),
    }[device]
    return nv_ptx.MMA(architecture, f"{shape}.{d}.{x}.{x}.{d}")


def as_tensor(values: np.ndarray, operands: str) -> torch.Tensor:
    """MMA-Sim takes fp6 and fp4 as codes, which end at a byte's sixth bit."""
    if (bits := parse_format(operands).bits) < 8:
        return torch.from_numpy(values.astype(TYPES[operands]).view(np.uint8) << 6 - bits)
    return torch.from_numpy(values).to(getattr(torch, operands, torch.float32))


def both(device: str, operands: str, sums: str, a: np.ndarray, b: np.ndarray) -> tuple[Work, Work]:
    format, row = parse_format(operands), DEVICES[device]
    unit = row.unit(row.row_for(format, format), parse_format(sums))
    factors = [Factor(x, format.smallest_normal) for x in (a, b)]
    peer, tensors = instruction(device, operands, sums), [as_tensor(x, operands) for x in (a, b)]
    start = torch.zeros(len(a), b.shape[1], dtype=getattr(torch, sums))
    return lambda: unit_product(*factors, unit), lambda: peer(*tensors, start).double().numpy()


def agreeing_results() -> int:
    random, count = np.random.default_rng(0), 0
    for device in DEVICES.values():
        for row, kind, terms in product(device.rows, HARD, TERMS):
            for operands, sums in product(row.operands, ("float32", "float16")):
                if sums == "float32" or row.float16_sums:
                    a, b = hard_values(random, kind, (2, 12, terms), operands)
                    ours, theirs = both(device.name, operands, sums, a, b.T)
                    case = f"{device.name}, {operands} into {sums}, {terms} {kind} terms"
                    np.testing.assert_array_equal(ours(), theirs(), case)
                    count += len(a) * len(b)
    return count


def agreeing_scaled_results() -> int:
    """One instruction for each pair of MX scales."""
    random, count, name = np.random.default_rng(0), 0, "float8_e4m3fn"
    format, device = parse_format(name), DEVICES["b200"]
    unit = device.unit(device.row_for(format, format), parse_format("float32"))
    kind = "m128n8k32.kind::mxf8f6f4.block32.f32.e4m3.e4m3.ue8m0"
    peer = nv_ptx.TCGen05MMABlockScale("Blackwell", kind)
    for kind, reach in product(HARD, (2, 20, 70)):
        elements = hard_values(random, kind, (2, 12, 128), name)
        scales = 2.0 ** random.integers(-reach, reach, (2, 12, 4))
        a, b = as_tensor(elements, name)
        left, right = torch.from_numpy(scales).to(torch.float8_e8m0fnu)
        wanted = torch.zeros(12, 12)
        for i in range(4):
            block = slice(32 * i, 32 * i + 32)
            wanted = peer(a[:, block], b[:, block].T, wanted, left[:, [i]], right[:, [i]].T)
        each = scales.repeat(32, -1)
        values, least = elements * each, format.smallest_normal * each
        found = unit_product(Factor(values[0], least[0]), Factor(values[1].T, least[1].T), unit)
        np.testing.assert_array_equal(found, wanted.numpy(), kind)
        count += found.size
    return count


def cpu_seconds(work: Work, repeats: int) -> float:
    seconds = []
    for _ in range(repeats):
        start = time.process_time()
        work()
        seconds.append(time.process_time() - start)
    return min(seconds)


def kernel_row(operands: str) -> Row:
    a, b = hard_values(np.random.default_rng(0), "mild", (2, 128, 1024), operands)
    ours, theirs = both("h100", operands, "float32", a, b.T.copy())
    name = f"An H100 product in {operands}, 128 x 1,024 x 128"
    return Row(name, cpu_seconds(ours, 20), "mmasim", cpu_seconds(theirs, 3), 100)


def minilm_row() -> Row:
    path, data = fetch("minilm")

    def seconds(device: str | None) -> float:
        return cpu_seconds(lambda: nnprec.analyze(path, data=data, dtype="bf16", device=device), 2)

    return Row("analyze MiniLM in bfloat16 on an h100", seconds("h100"), "none", seconds(None), 0.5)


def rows() -> Iterator[Row]:
    with threads(1):
        yield from map(kernel_row, ("bfloat16", "float8_e4m3fn"))
        yield minilm_row()


if __name__ == "__main__":
    print(f"{agreeing_results() + agreeing_scaled_results():,} results agree with MMA-Sim's.")
    print(*rows(), sep="\n")

"""Simulates what `measure` recorded, on the same weights and inputs, and prints both."""

import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

import nnprec
from benchmarks.hardware import accumulators
from benchmarks.hardware.kernels import KERNELS, run
from benchmarks.hardware.measure import Record, measure
from benchmarks.hardware.networks import DESIGNS, Layer, Network, dense, fingerprint
from nnprec.precision.devices import find_device

GOAL = 0.15  # digits between a simulation and the real kernels

Keys = Sequence[str]  # as `--set` takes them


@dataclass(frozen=True)
class Gap:
    network: str
    kernels: str
    real: float
    simulated: float

    @property
    def size(self) -> float:
        """Positive where the simulation is too optimistic."""
        return self.simulated - self.real

    @property
    def met(self) -> bool:
        return abs(self.size) <= GOAL


@contextmanager
def model_file(
    layers: list[Layer], inputs: np.ndarray, weights: Mapping[str, np.ndarray]
) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "network.yaml")
        np.save(path.with_name("inputs.npy"), inputs)
        np.savez(path.with_name("weights.npz"), **weights)
        keys = {"input": {"data": "inputs.npy"}, "weights": "weights.npz", "layers": layers}
        path.write_text(json.dumps(keys))
        yield path


def check_draws(recorded: Record, *arrays: np.ndarray) -> None:
    if recorded["fingerprint"] != fingerprint(*arrays):
        raise ValueError("the record was made from other weights or inputs: measure it again")


def check_meaning(model: Path, network: Network, output: str) -> None:
    """Digits only compare if both sides compute the same function."""
    dump = model.with_name("dump.npz")
    nnprec.analyze(model, dtype="float32", data=network.inputs[:2], dump=dump)
    with np.load(dump) as arrays:
        expected = run(network, torch.float64, "cpu")[:2].numpy()
        np.testing.assert_allclose(arrays[f"reference/{output}"], expected, 1e-9, 1e-12)


def network_gaps(record: Record, keys: Keys | None = None) -> Iterator[Gap]:
    keys = ["attention=true", *(keys or ())]  # the measured kernels narrow every product
    for name, recorded in record["networks"].items():
        network, layers = Network(DESIGNS[name]), DESIGNS[name].named_layers()
        check_draws(recorded, network.inputs, *network.weights().values())
        dtypes = sorted({KERNELS[label].dtype for label in recorded["digits"]})
        with model_file(layers, network.inputs, network.weights()) as model:
            check_meaning(model, network, layers[-1]["name"])
            runs = dict(
                zip(dtypes, nnprec.analyze(model, dtype=dtypes, set=keys).runs, strict=True)
            )
        for label, real in recorded["digits"].items():
            yield Gap(name, label, real, runs[KERNELS[label].dtype].output.digits)


def simulated_sums(recorded: Record, keys: Keys) -> tuple[float, np.ndarray]:
    """The digits and the values. The formats hold the operands, so only the accumulator rounds."""
    pair = accumulators.operands(recorded["kernel"], recorded["signs"], recorded["fan_in"]).numpy()
    check_draws(recorded, pair)
    kernel = accumulators.ACCUMULATORS[recorded["kernel"]]
    format = kernel.format or str(kernel.operands)
    keys = [f"weights={format}", f"operands={format}", *kernel.keys, *keys]
    layers = [dense(accumulators.SIDE, name="sum", bias=False)]
    with model_file(layers, pair[0], {"sum.weight": pair[1]}) as model:
        dump = model.with_name("dump.npz")
        report = nnprec.analyze(model, dtype="float32", set=keys, dump=dump)
        with np.load(dump) as arrays:
            return report.runs[0].output.digits, arrays["simulated/sum"]


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    for row in [header, ["---"] * len(header), *rows]:
        print("|", " | ".join(row), "|")
    print()


def compare_networks(record: Record, keys: Keys | None = None) -> list[Gap]:
    """Prints the real digits, and in brackets the simulation's gap to them."""
    gaps = list(network_gaps(record, keys))
    cells: dict[str, dict[str, str]] = {}
    for gap in gaps:
        cell = f"{gap.real:.2f} ({gap.size:+z.2f})"
        cells.setdefault(gap.network, {})[gap.kernels] = cell if gap.met else f"**{cell}**"
    print(f"{record['hardware']}, PyTorch {record['torch']}: real digits (simulated - real)\n")
    print_table(
        ["Network", *cells[gaps[0].network]], [[name, *row.values()] for name, row in cells.items()]
    )
    print(f"{sum(gap.met for gap in gaps)} of {len(gaps)} are within {GOAL} digits.\n")
    return gaps


def compare_cpu() -> list[Gap]:
    """Measures PyTorch on this CPU, and prints and returns the comparison."""
    return compare_networks(measure("cpu"))


def compare_sums(record: Record, keys: Keys | None = None) -> None:
    """Prints digits, and how many results have the very bits of our model of the record's GPU."""
    device = find_device(record["hardware"])
    keys = [*([f"device={device.name}"] if device else []), *(keys or [])]
    digits: dict[tuple[str, str], list[str]] = {}
    equal: dict[tuple[str, str], list[str]] = {}
    for row in record["sums"]:
        case, (kept, values) = (row["kernel"], row["signs"]), simulated_sums(row, keys)
        cell = " / ".join(f"{figure:.2f}" for figure in (row["large"], row["small"], kept))
        digits.setdefault(case, []).append(cell)
        if "large_values" in row:  # older records have none
            shares = (np.mean(values[0] == row[f"{size}_values"]) for size in ("large", "small"))
            equal.setdefault(case, []).append(" / ".join(f"{share:.0%}" for share in shares))
    header = ["Kernel", "Signs", *(f"{fan_in:,}" for fan_in in accumulators.FAN_INS)]
    print(f"Simulated with {', '.join(keys) or 'no device'}.\n")
    for title, cells in (
        ("Digits of the sums alone, by fan-in: large product / small product / simulated", digits),
        ("Results with the simulation's bits, by fan-in: large product / small product", equal),
    ):
        print(f"{title}\n")
        print_table(header, [[*case, *row] for case, row in cells.items()])


def print_probes(record: Record) -> None:
    sides = next(iter(record["tf32"].values()))
    print_table(
        ["float32 to tf32", *(f"{side} x {side}" for side in sides)],
        [[route, *rules.values()] for route, rules in record["tf32"].items()],
    )
    print_table(
        ["Kernel", "Bits kept in a sum", "Truncates"],
        [[name, *map(str, found.values())] for name, found in record["bits"].items()],
    )

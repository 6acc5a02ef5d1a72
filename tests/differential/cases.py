"""Turns a seed into a case: a network, its samples, a dtype and a budget."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx

from tests.differential.evaluator import TYPES
from tests.differential.hazards import HAZARDS, Dose
from tests.differential.layers import RandomNetwork
from tests.differential.network import Network

ROUND = 2 * len(HAZARDS)  # this many seeds in a row give every hazard and its twin


def format_digits(dtype: str) -> float:
    return (ml_dtypes.finfo(TYPES[dtype]).nmant + 1) * math.log10(2) + 0.37


@dataclass(frozen=True)
class Case:
    seed: int
    hazard: str
    harmful: bool
    network: Network
    dtype: str
    budget: dict[str, float]

    def write(self, folder: Path) -> Path:
        """The files that a user would have. Returns the YAML file, which names the others."""
        onnx.save(self.network.to_onnx(), folder / "model.onnx")
        np.savez(folder / "samples.npz", **self.network.inputs)
        settings = {
            "onnx": "model.onnx",
            "input": {"data": "samples.npz"},
            "precision": {"dtype": self.dtype},
            "budget": self.budget,
        }
        if self.network.output_kinds:
            settings["output_kind"] = self.network.output_kinds
        path = folder / "case.yaml"
        path.write_text(json.dumps(settings))
        return path

    def __str__(self) -> str:
        net = self.network

        def operand(name: str) -> str:
            if name not in net.constants:
                return name.rpartition("/")[2].removesuffix("_output_0")
            x = net.constants[name].astype(float)
            return f"{x.item():.3g}" if x.size == 1 else f"[{x.min():.3g} to {x.max():.3g}]"

        twin = "" if self.harmful else " (healthy twin)"
        lines = [f"Case {self.seed}: {self.hazard}{twin} in {self.dtype}, budget {self.budget}"]
        lines += [f"  input {name} {x.shape}" for name, x in net.inputs.items()]
        for node in net.nodes:
            result = node.outputs[-1]
            notes = ["planted"] * (node.name in net.planted) + ["output"] * (result in net.outputs)
            call = f"{node.name}({', '.join(map(operand, node.inputs))})"
            lines.append(f"  {call} {net.shape(result)} {' '.join(notes)}".rstrip())
        lines += [
            f"  aimed at axis {part.axis}: {sorted(part.indices.tolist())}" for part in net.parts
        ]
        return "\n".join(lines)


def draw_budget(rng: np.random.Generator, dtype: str, *, labels: bool) -> dict[str, float]:
    """Mostly one that a healthy network meets, and now and then one that none does."""
    most = format_digits(dtype)
    digits = rng.uniform(1, most - 1.4) if rng.random() < 0.9 else most + rng.uniform(0.2, 0.5)
    digits = round(digits, 2)
    budgets = [{"min_digits": digits}] * 5 + [
        {"min_worst_sample_digits": digits},
        {"max_lost_digits": round(max(most - digits, 0), 2)},
        {"max_abs_error": float(f"{4 * 10**-digits:.2g}")},
    ]
    budget = budgets[rng.integers(len(budgets))]
    if labels and rng.random() < 0.4:
        budget["min_agreement"] = float(rng.choice([0.7, 0.85, 0.95]))
    return budget


def draw(seed: int) -> Case:
    """An even seed has the hazard, and the next seed is its healthy twin."""
    pair, twin = divmod(seed, 2)
    hazard = HAZARDS[pair % len(HAZARDS)]
    sizes, doses, limits = np.random.default_rng(pair).spawn(3)
    dtype = str(doses.choice(["float16", "float16", "bfloat16", "float32"]))
    net = RandomNetwork(sizes)
    hazard(net, Dose(doses, dtype, harmful=not twin))
    budget = draw_budget(limits, dtype, labels=hazard.__name__ == "labels")
    if net.body and limits.random() < 0.3:  # a healthy output beside the others, first or last
        y = net.linear(net.body, gains=10 ** limits.uniform(-1, 1))
        net.outputs.insert(limits.choice([0, len(net.outputs)]), y)
    return Case(seed, hazard.__name__, not twin, net, dtype, budget)

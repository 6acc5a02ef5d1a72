"""Holds `plan --dtype fixed` against single formats, exhaustive search, fresh samples and hls4ml.

    python -m benchmarks.word_lengths [--no-hls]

It needs PyTorch, and hls4ml with g++. Plans are judged by the NumPy evaluator below, which shares
no code with the simulator. Only the rule for the margin is nnprec's own.
"""

import itertools
import json
import sys
import tempfile
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from io import StringIO
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import nnprec
from nnprec.numerics.arrays import Array
from nnprec.questions.plan.word_lengths import growth

SAMPLES, FRESH = 2000, 20_000
WINDOW = 2  # bits on each side of the plan's lengths, where all lengths would be too many
PROCESSOR = (8, 16, 32)


def friedman(x: Array) -> Array:
    a, b, c, d, e = ((x[:, :5] + 2) / 4).T
    return (10 * np.sin(np.pi * a * b) + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e)[:, None] - 14


def thermistor(x: Array) -> Array:
    return 1 / (1 / 298 + (x[:, :1] / 2 + x[:, 1:2] / 20) / 3950) - 273


def arm(x: Array) -> Array:
    angles = x.cumsum(1) / 2
    return np.stack([np.cos(angles).sum(1), np.sin(angles).sum(1)], 1)


def mass(x: Array) -> Array:
    return np.hypot.reduce(x, 1)[:, None]


def torque(x: Array) -> Array:
    return 3 * x[:, :1] * x[:, 1:2] + np.tanh(x[:, 2:3])


def bands(x: Array) -> Array:
    return np.log1p(np.abs(np.fft.rfft(x))[:, :4])


class Problem(NamedTuple):
    target: Callable[[Array], Array]
    inputs: int
    normal: bool  # or else uniform from -2 to 2
    hidden: tuple[int, ...]
    activation: str
    limit: float  # max_abs_error


PROBLEMS = {
    "thermistor": Problem(thermistor, 2, False, (16,), "tanh", 0.05),
    "torque": Problem(torque, 3, False, (24,), "relu", 0.05),
    "friedman": Problem(friedman, 5, False, (32,), "relu", 0.1),
    "mass": Problem(mass, 8, True, (32,), "relu", 0.02),
    "arm": Problem(arm, 3, False, (32, 32), "tanh", 0.05),
    "bands": Problem(bands, 16, True, (64, 32), "relu", 0.05),
    "friedman-deep": Problem(friedman, 10, False, (32, 32, 16), "relu", 0.05),
    "torque-sigmoid": Problem(torque, 3, True, (32, 16), "sigmoid", 0.1),
    "arm-relu": Problem(arm, 6, True, (64, 32, 32), "relu", 0.01),
    "mass-wide": Problem(mass, 32, True, (64, 16), "tanh", 0.01),
}
IN_HLS4ML = ("friedman-deep", "arm")
_MODULES = {"relu": torch.nn.ReLU, "tanh": torch.nn.Tanh, "sigmoid": torch.nn.Sigmoid}
_FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "relu": lambda x: np.maximum(x, 0),
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}


class Q(NamedTuple):
    integer: int
    fraction: int
    signed: bool = True

    @classmethod
    def of(cls, name: str) -> "Q":
        integer, fraction = name.lstrip("uq").split(".")
        return cls(int(integer), int(fraction), name[0] == "q")

    @property
    def bits(self) -> int:
        return self.integer + self.fraction

    def round(self, x: Array) -> Array:
        top, scale = 2.0 ** (self.bits - self.signed), 2.0**self.fraction
        return np.asarray(np.rint(x * scale).clip(-top * self.signed, top - 1) / scale)


Formats = dict[tuple[str, str], Q]  # by layer and key


@dataclass
class Network:
    problem: Problem
    module: torch.nn.Sequential
    given: Array
    fresh: Array

    def __post_init__(self) -> None:
        self.weights = {k: x.numpy().astype(float) for k, x in self.module.state_dict().items()}
        self.names = [name for name, _ in self.module.named_children()]
        self.truth = self.run(self.given)

    def run(self, x: Array, formats: Formats | None = None) -> Array:
        def stored(x: Array, layer: str, key: str = "storage") -> Array:
            return formats[layer, key].round(x) if formats else x

        x = stored(x, "input")
        for name in self.names:
            if name.startswith("fc"):
                weight = stored(self.weights[f"{name}.weight"], name, "weights")
                x = stored(x @ weight.T + stored(self.weights[f"{name}.bias"], name), name)
            else:
                x = stored(_FUNCTIONS[self.problem.activation](x), name)
        return x

    def passes(self, formats: Formats, margin: bool = True) -> bool:
        errors = self.run(self.given, formats) - self.truth
        worst, limit = abs(errors).max(), self.problem.limit
        if worst > limit or not margin:
            return bool(worst <= limit)
        return bool(worst * growth(np.linalg.norm(errors, axis=1), errors.size) <= limit)

    def bits(self, formats: Formats) -> int:
        """Of the parameters and all of one sample's results, alive at once or not."""
        width = self.problem.inputs
        total = width * formats["input", "storage"].bits
        for name in self.names:
            if name.startswith("fc"):
                weight = self.weights[f"{name}.weight"]
                width = len(weight)
                total += weight.size * formats[name, "weights"].bits
                total += width * formats[name, "storage"].bits
            total += width * formats[name, "storage"].bits
        return total

    def plan(self, **options: Any) -> Any:
        layers = [
            {"type": "dense", "name": name, "units": len(self.weights[f"{name}.bias"])}
            if name.startswith("fc")
            else {"type": self.problem.activation, "name": name}
            for name in self.names
        ]
        return nnprec.plan(
            {"layers": layers},
            data=self.given,
            weights=self.weights,
            dtype="fixed",
            budget={"max_abs_error": self.problem.limit},
            **options,
        )


def trained(problem: Problem, seed: int) -> Network:
    random = np.random.default_rng(seed)
    torch.manual_seed(seed)

    def draw(count: int) -> Array:
        shape = count, problem.inputs
        return random.normal(size=shape) if problem.normal else random.uniform(-2, 2, shape)

    x = draw(1024)
    inputs, targets = (torch.tensor(each).float() for each in (x, problem.target(x)))
    widths = [problem.inputs, *problem.hidden, targets.shape[1]]
    modules: OrderedDict[str, torch.nn.Module] = OrderedDict()
    for number, sizes in enumerate(itertools.pairwise(widths), 1):
        modules[f"fc{number}"] = torch.nn.Linear(*sizes)
        modules[f"act{number}"] = _MODULES[problem.activation]()
    modules.popitem()
    module = torch.nn.Sequential(modules)
    optimiser = torch.optim.Adam(module.parameters(), 0.01)
    for _ in range(600):
        optimiser.zero_grad()
        (module(inputs) - targets).square().mean().backward()
        optimiser.step()
    return Network(problem, module.eval(), draw(SAMPLES), draw(FRESH))


def formats_of(report: Any) -> Formats:
    layers = report.plan.layers.items()
    return {(name, key): Q.of(x) for name, keys in layers for key, x in keys.items()}


def shortest_single(network: Network, words: Formats) -> int:
    """With any binary point, no room and no margin: it need only pass on the samples given."""
    singles = (Q(integer, bits - integer) for bits in range(2, 33) for integer in range(1, bits))
    return next(q for q in singles if network.passes(dict.fromkeys(words, q), margin=False)).bits


def over_optimum(
    network: Network, planned: Formats, lengths: Callable[[int], Sequence[int]], any_length: bool
) -> float:
    """How much more the plan takes than the least that passes, with the same integer bits."""
    # A ReLU with any length has no better choice than the fraction bits of its input.
    relus = [
        x for x in network.names if x.startswith("act") and network.problem.activation == "relu"
    ]
    tied = relus if any_length else []
    free = [word for word in planned if word[0] not in tied]

    def candidates() -> Iterator[Formats]:
        for bits in itertools.product(*(lengths(planned[word].bits) for word in free)):
            pairs = zip(free, bits, strict=True)
            formats = {x: planned[x]._replace(fraction=n - planned[x].integer) for x, n in pairs}
            for name in tied:
                fraction = formats[name.replace("act", "fc"), "storage"].fraction
                formats[name, "storage"] = planned[name, "storage"]._replace(fraction=fraction)
            if all(q.fraction >= 0 for q in formats.values()):
                yield formats

    own = network.bits(planned)
    cheaper = sorted((x for x in candidates() if network.bits(x) < own), key=network.bits)
    return own / network.bits(next(filter(network.passes, cheaper), planned)) - 1


def compiled(module: torch.nn.Module, shape: Sequence[int], settings: Path) -> Any:
    import hls4ml

    with redirect_stdout(StringIO()):
        config = hls4ml.utils.config_from_pytorch_model(module, tuple(shape))
        planned = json.loads(settings.read_text())
        config |= {**planned, "Model": config["Model"] | planned["Model"]}
        model = hls4ml.converters.convert_from_pytorch_model(
            module, hls_config=config, output_dir=str(settings.parent / "hls"), backend="Vitis"
        )
        model.compile()
    return model


def in_hls4ml(network: Network, folder: Path) -> tuple[float, float, float]:
    """The worst errors that the plan found, and that hls4ml has on the given and fresh samples."""
    report = network.plan(out=folder / "plan.json")
    model = compiled(network.module, [network.problem.inputs], folder / "plan.json")
    given, fresh = (
        float(abs(model.predict(x).reshape(len(x), -1) - network.run(x)).max())
        for x in (network.given, network.fresh)
    )
    return report.runs[0].output.max_abs_error, given, fresh


def padded_pool_in_hls4ml(folder: Path) -> tuple[float, float]:
    """The worst errors that the plan found, and that hls4ml has."""
    torch.manual_seed(0)
    nn, settings = torch.nn, folder / "plan.json"
    layers = nn.Conv1d(2, 3, 3), nn.ReLU(), nn.MaxPool1d(3, 2, 1), nn.Flatten(), nn.Linear(15, 2)
    module, x = nn.Sequential(*layers).eval(), torch.randn(300, 2, 12)
    budget = {"max_abs_error": 0.02}
    report = nnprec.plan(module, data=x, dtype="fixed", budget=budget, out=settings)
    theirs = compiled(module, x.shape[1:], settings).predict(x.numpy()).reshape(len(x), -1)
    return report.plan.margin.measured, float(abs(theirs - module(x).detach().numpy()).max())


def main() -> int:
    torch.set_num_threads(1)
    networks = {name: trained(x, seed) for seed, (name, x) in enumerate(PROBLEMS.items())}
    print(
        "network         bits a weight  single  saved  bare single  saved  fresh error / limit  "
        "over optimum: any length, 8/16/32"
    )
    savings, excesses, held = [], [], 0
    for name, network in networks.items():
        report = network.plan()
        formats, plan, own = formats_of(report), report.plan, report.runs[0].weight_bytes
        each, bare = 8 * own / sum(plan.parameters.values()), shortest_single(network, formats)
        savings.append(1 - own / plan.uniform.weight_bytes)
        errors = network.run(network.fresh, formats) - network.run(network.fresh)
        fresh = abs(errors).max() / network.problem.limit
        held += fresh <= 1
        over: list[float | None] = [None, None]
        if len(network.problem.hidden) == 1:
            over[0] = over_optimum(
                network, formats, lambda n: range(n - WINDOW, n + WINDOW + 1), any_length=True
            )
        if len(network.problem.hidden) <= 2:
            typed = formats_of(network.plan(word_lengths=PROCESSOR))
            over[1] = over_optimum(network, typed, lambda _: PROCESSOR, any_length=False)
        excesses += [x for x in over if x is not None]
        print(
            f"{name:15} {each:13.1f}  {plan.uniform.dtype:6} {savings[-1]:6.0%} {bare:7} bits "
            f"{1 - each / bare:6.0%} {fresh:20.2f}",
            *(f"{'-' if x is None else f'{x:.1%}':>16}" for x in over),
            flush=True,
        )
    mean = float(np.mean(savings))
    targets = {
        f"25% fewer weight bits on average ({mean:.0%}, and at least {min(savings):.0%})": (
            mean >= 0.25
        ),
        f"within 5% of exhaustive search (worst {max(excesses):.1%})": max(excesses) <= 0.05,
        f"max_abs_error holds on fresh samples in nine ({held})": held >= 9,
    }
    for name in () if "--no-hls" in sys.argv else IN_HLS4ML:
        with tempfile.TemporaryDirectory() as folder:
            planned, given, fresh = in_hls4ml(networks[name], Path(folder))
        limit = PROBLEMS[name].limit
        figures = f"planned {planned:.6f}, hls4ml {given:.6f}, fresh {fresh:.6f}"
        targets[f"{name} meets {limit} in hls4ml ({figures})"] = max(given, fresh) <= limit
    if "--no-hls" not in sys.argv:
        with tempfile.TemporaryDirectory() as folder:
            planned, given = padded_pool_in_hls4ml(Path(folder))
        figures = f"planned {planned:.6f}, hls4ml {given:.6f}"
        targets[f"a padded pool is as planned in hls4ml ({figures})"] = abs(given - planned) < 1e-6
    for target, met in targets.items():
        print("met   " if met else "MISSED", target)
    return int(not all(targets.values()))


if __name__ == "__main__":
    sys.exit(main())

"""Holds nnprec against ONNX Runtime, PyTorch and known figures, on real models.

Usage: python -m benchmarks.validate [PART ...]. Exits with 1 if any check misses.
"""

import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnx.reference import ReferenceEvaluator

import nnprec
from benchmarks.hardware.comparison import GOAL, compare_cpu, print_table
from benchmarks.models import fetch
from nnprec.analysis.results import Run
from nnprec.engine.arithmetic import FLOAT64
from nnprec.engine.evaluate import evaluate
from nnprec.io.job import load_job

RUNTIME_GAP = 0.5  # digits that ONNX Runtime's float32 may fall below the simulated one
FIGURE_GAP = 0.15
PREDICTION_GAP = 0.1

NAN = None
# Output digits in float16 and bfloat16, as an independent node-by-node rounding measured them.
KNOWN: Mapping[tuple[str, bool], tuple[float | None, float | None]] = {
    ("t5-small", False): (0.0, 1.9),
    ("minilm", False): (NAN, NAN),
    ("minilm", True): (2.6, 1.7),  # with clamp_constants
    ("resnet18", False): (3.4, 2.3),
    ("cancer-unscaled", False): (2.2, 1.3),
}


class Check(NamedTuple):
    what: str
    got: str
    wanted: str
    met: bool


def near(what: str, got: float, wanted: float, gap: float) -> Check:
    return Check(what, f"{got:.2f}", f"{wanted:.2f} ± {gap}", abs(got - wanted) <= gap)


def at_least(what: str, got: float, least: float) -> Check:
    return Check(what, f"{got:.2f}", f"{least:.2f} or more", got >= least)


def digits(values: np.ndarray, exact: np.ndarray) -> float:
    return float(-np.log10(np.linalg.norm(values.ravel() - exact.ravel()) / np.linalg.norm(exact)))


def reference_output(path: Path, data: Path) -> np.ndarray:
    model = load_job(path, data=data).model
    (output,) = (i for i in model.graph.outputs.values() if not model.graph.nodes[i].integer)
    given = {i: FLOAT64.lift(x) for i, x in model.feed(range(model.evaluations)).items()}
    return evaluate(model.graph.nodes, FLOAT64.step, given, keep={output})[output]


def runtime_output(path: Path, data: Path) -> np.ndarray:
    """The last one: a classifier's labels come first, and its probabilities as dictionaries."""
    onnxruntime.set_default_logger_severity(3)
    output = onnxruntime.InferenceSession(path).run(None, dict(np.load(data)))[-1]
    return np.array([[*row.values()] for row in output]) if isinstance(output, list) else output


def model_checks(name: str) -> Iterator[Check]:
    path, data = fetch(name)
    single, *halves = nnprec.analyze(path, data=data, dtype="float32,float16,bfloat16").runs
    real = digits(runtime_output(path, data), reference_output(path, data))
    yield at_least("ONNX Runtime against the reference", real, single.output.digits - RUNTIME_GAP)
    yield prediction(single)
    yield from figures(halves, KNOWN.get((name, False)))
    if (name, True) in KNOWN:
        clamped = nnprec.analyze(path, data=data, dtype="fp16,bf16", set="clamp_constants=true")
        yield from figures(clamped.runs, KNOWN[name, True])
    if name in CAUSES:
        yield from CAUSES[name](halves[0], path)


def prediction(run: Run) -> Check:
    output = run.output
    return near(f"{run.label}, predicted", output.predicted_digits, output.digits, PREDICTION_GAP)


def figures(runs: list[Run], known: tuple[float | None, ...] | None) -> Iterator[Check]:
    for run, wanted in zip(runs, known or (), strict=False):
        if wanted is NAN:
            broken = run.output.nonfinite_samples
            yield Check(f"{run.label}, samples with NaN", str(broken), "some", broken > 0)
        else:
            yield near(f"{run.label}, measured", run.output.digits, wanted, FIGURE_GAP)
    yield from map(prediction, runs)


def first_square(half: Run, path: Path) -> Iterator[Check]:
    square = next(node.name for node in onnx.load(path).graph.node if node.op_type == "Pow")
    got = [f"{each.code} {each.severity} in {each.layer}" for each in half.findings[:1]]
    wanted = f"overflow error in {square}"
    yield Check("float16, first finding", "".join(got), wanted, got == [wanted])


def mask_constant(half: Run, path: Path) -> Iterator[Check]:
    got, wanted = [each.code for each in half.findings[:1]], "constant_out_of_range"
    yield Check("float16, first finding", "".join(got), wanted, got == [wanted])


def weights_share(half: Run, path: Path) -> Iterator[Check]:
    share = sum(each.share for each in half.sources if each.source == "weights")
    yield near("float16, the weights' share", share, 0.75, 0.1)


def gain_from_scaling(half: Run, path: Path) -> Iterator[Check]:
    unscaled, data = fetch("cancer-unscaled")
    gain = (
        half.output.digits - nnprec.analyze(unscaled, data=data, dtype="fp16").runs[0].output.digits
    )
    yield near("float16, gained by scaling", gain, 1.6, FIGURE_GAP)


CAUSES = {
    "t5-small": first_square,
    "minilm": mask_constant,
    "resnet18": weights_share,
    "cancer-scaled": gain_from_scaling,
}


def plan_checks(least: float = 2.5) -> Iterator[Check]:
    path, data = fetch("t5-small")
    with tempfile.TemporaryDirectory() as scratch:
        mixed = Path(scratch, "mixed.onnx")
        report = nnprec.plan(path, data=data, dtype="fp16,fp32", min_digits=least, export=mixed)
        yield Check("A plan exists", "yes" if report.plan else "no", "yes", bool(report.plan))
        if not report.plan:
            return
        simulations, dtypes = report.plan.simulations, [*report.plan.layers.values()]
        yield at_least("Planned digits", report.runs[0].output.digits, least)
        yield Check("Simulations", str(simulations), "6 at most", simulations <= 6)
        narrow = dtypes.count("float16")
        yield Check(
            "Layers in float16", f"{narrow} of {len(dtypes)}", "most", narrow > len(dtypes) / 2
        )
        onnx.checker.check_model(mixed, full_check=True)
        exact = reference_output(path, data)
        with np.errstate(all="ignore"):  # T5 takes the log of a distance of 0, and discards it
            (output,) = ReferenceEvaluator(str(mixed)).run(None, dict(np.load(data)))
        yield at_least("Exported, in onnx.reference", digits(output, exact), least)
        yield at_least(
            "Exported, in ONNX Runtime", digits(runtime_output(mixed, data), exact), least
        )


def pytorch_checks() -> Iterator[Check]:
    gaps = compare_cpu()
    networks = {gap.network for gap in gaps}
    met = len(networks - {gap.network for gap in gaps if not gap.met})
    name = f"Networks within {GOAL} digits in every dtype"
    yield Check(name, f"{met} of {len(networks)}", "10 or more", met >= 10)


MODELS = ("minilm", "t5-small", "resnet18", "distilgpt2", "cancer-unscaled", "cancer-scaled")
PARTS: Mapping[str, Callable[[], Iterator[Check]]] = {
    **{name: partial(model_checks, name) for name in MODELS},
    "t5-plan": plan_checks,
    "pytorch": pytorch_checks,
}


def main(parts: list[str]) -> bool:
    checks = []
    for part in parts:
        print(f"Checking {part}", file=sys.stderr, flush=True)
        checks += [(part, check) for check in PARTS[part]()]
    rows = [[part, *check[:3], "ok" if check.met else "MISSED"] for part, check in checks]
    print_table(["Part", "Check", "Got", "Wanted", "Verdict"], rows)
    met = sum(check.met for _, check in checks)
    print(f"{met} of {len(checks)} checks are met.")
    return met == len(checks)


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(PARTS):
        sys.exit(f"unknown part {', '.join(sorted(unknown))}; choose from {', '.join(PARTS)}")
    sys.exit(0 if main(sys.argv[1:] or [*PARTS]) else 1)

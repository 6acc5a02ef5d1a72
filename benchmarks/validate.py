"""Holds nnprec against ONNX Runtime, PyTorch, NumPy and known figures, on real models.

Usage: python -m benchmarks.validate [PART ...], or make validate PARTS="PART ...". Exits with 1
if any check misses.
"""

import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
from onnx.reference import ReferenceEvaluator

import nnprec
from benchmarks import checkpoints, firmware, gguf_plans, hls, real_models
from benchmarks.hardware.comparison import GOAL, compare_cpu, print_table
from benchmarks.models import fetch
from benchmarks.perceptron import probabilities
from nnprec.engine.evaluate import evaluate
from nnprec.frontends.job import load_job
from nnprec.reference.arithmetic import FLOAT64
from nnprec.results import Run

RUNTIME_GAP = 0.5  # digits that ONNX Runtime's float32 may fall below the simulated one
FIGURE_GAP = 0.15
NUMPY_GAP = 0.02  # the same weights and roundings: only the order of float32 sums differs
PREDICTION_GAP = 0.1

HALVES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
# Output digits in each of them, as an independent node-by-node rounding measured them.
KNOWN = {"t5-small": (0.0, 1.9), "minilm": (2.6, 1.7), "resnet18": (3.4, 2.3)}
# These are trained here, and their digits vary with the training, so no constant can be known.
PERCEPTRONS = ("cancer-unscaled", "cancer-scaled")


class Check(NamedTuple):
    what: str
    got: str
    wanted: str
    met: bool


def near(what: str, got: float, wanted: float, gap: float) -> Check:
    return Check(what, f"{got:.2f}", f"{wanted:.2f} ± {gap}", abs(got - wanted) <= gap)


def at_least(what: str, got: float, least: float) -> Check:
    return Check(what, f"{got:.2f}", f"{least:.2f} or more", got >= least)


def digits(values: np.ndarray, exact: np.ndarray, data: Path) -> float:
    """Without the padded positions, as in nnprec's figures."""
    error, inputs = values.reshape(exact.shape) - exact, np.load(data)
    if "attention_mask" in inputs:
        live = inputs["attention_mask"].ravel() != 0
        error, exact = (x.reshape(len(live), -1)[live] for x in (error, exact))
    return float(-np.log10(np.linalg.norm(error) / np.linalg.norm(exact)))


def numpy_digits(name: str, dtype: str) -> float:
    path, data = fetch(name)
    values, exact = (
        probabilities(path, np.load(data)["X"], each) for each in (HALVES[dtype], np.float64)
    )
    return digits(values, exact, data)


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
    single, *halves = nnprec.analyze(path, data=data, dtype=["float32", *HALVES]).runs
    real = digits(runtime_output(path, data), reference_output(path, data), data)
    yield at_least("ONNX Runtime against the reference", real, single.output.digits - RUNTIME_GAP)
    yield from measurements(name, halves)
    yield from map(prediction, [single, *halves])
    if name in CAUSES:
        yield from CAUSES[name](halves, path)


def prediction(run: Run) -> Check:
    output, what = run.output, f"{run.label}, predicted"
    if output.digits < 1:
        got = output.beyond_first_order
        return Check(what, got or "a figure", "no figure", bool(got))
    low, high = output.predicted_interval
    met = abs(output.predicted_digits - output.digits) <= PREDICTION_GAP
    got = f"{output.predicted_digits:.2f} ({low:.2f} to {high:.2f})"
    wanted = f"{output.digits:.2f} ± {PREDICTION_GAP}, or inside"
    return Check(what, got, wanted, met or low <= output.digits <= high)


def measurements(name: str, halves: list[Run]) -> Iterator[Check]:
    if name in KNOWN:
        for run, wanted in zip(halves, KNOWN[name], strict=True):
            yield near(f"{run.label}, measured", run.output.digits, wanted, FIGURE_GAP)
    if name in PERCEPTRONS:
        for run in halves:
            wanted = numpy_digits(name, run.dtype)
            yield near(f"{run.label}, against NumPy", run.output.digits, wanted, NUMPY_GAP)


def first_square(halves: list[Run], path: Path) -> Iterator[Check]:
    square = next(node.name for node in onnx.load(path).graph.node if node.op_type == "Pow")
    got = [f"{each.code} {each.severity} in {each.layer}" for each in halves[0].findings[:1]]
    wanted = f"overflow error in {square}"
    yield Check("float16, first finding", "".join(got), wanted, got == [wanted])


def lowest_constant(halves: list[Run], path: Path) -> Iterator[Check]:
    """The mask's constant is `finfo(float32).min`, which stands for the lowest of any dtype."""
    for run in halves:
        got = sorted(
            {
                f"{each.code} {each.severity}"
                for each in run.findings
                if each.severity == "error" or each.code == "constant_out_of_range"
            }
        )
        wanted = "constant_out_of_range info"
        yield Check(
            f"{run.label}, the mask and any errors", ", ".join(got), wanted, got == [wanted]
        )
        broken = run.output.nonfinite_samples
        yield Check(f"{run.label}, samples with NaN", str(broken), "0", broken == 0)


def parameters_share(halves: list[Run], path: Path) -> Iterator[Check]:
    """Kernels are the source `weights`, and biases the source `storage`."""
    share = sum(each.share for each in halves[0].sources if each.source in {"weights", "storage"})
    yield near("float16, the parameters' share", share, 0.75, 0.1)


def gain_from_scaling(halves: list[Run], path: Path) -> Iterator[Check]:
    model, data = fetch("cancer-unscaled")
    (unscaled,) = nnprec.analyze(model, data=data, dtype="float16").runs
    gain = halves[0].output.digits - unscaled.output.digits
    wanted = numpy_digits("cancer-scaled", "float16") - numpy_digits("cancer-unscaled", "float16")
    yield near("float16, gained by scaling, against NumPy", gain, wanted, NUMPY_GAP)


CAUSES = {
    "t5-small": first_square,
    "minilm": lowest_constant,
    "resnet18": parameters_share,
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
        yield at_least("Exported, in onnx.reference", digits(output, exact, data), least)
        yield at_least(
            "Exported, in ONNX Runtime", digits(runtime_output(mixed, data), exact, data), least
        )


def pytorch_checks() -> Iterator[Check]:
    gaps = compare_cpu()
    networks = {gap.network for gap in gaps}
    met = len(networks - {gap.network for gap in gaps if not gap.met})
    name = f"Networks within {GOAL} digits in every dtype"
    yield Check(name, f"{met} of {len(networks)}", "10 or more", met >= 10)


def module_checks(name: str) -> Iterator[Check]:
    for x in real_models.agreements(name):
        yield near(f"{x.dtype}, against PyTorch", x.digits, x.real_digits, real_models.DIGITS_GAP)
        wanted = f"{x.real_kl:.2e} ± {real_models.KL_GAP:.0%}"
        yield Check(f"{x.dtype}, KL", f"{x.kl:.2e}", wanted, x.kl_met)
        alarms = ", ".join(x.false_alarms) or "none"
        yield Check(f"{x.dtype}, false alarms", alarms, "none", not x.false_alarms)


MODELS = ("minilm", "t5-small", "resnet18", "distilgpt2", *PERCEPTRONS)
PARTS: Mapping[str, Callable[[], Iterator[Check]]] = {
    **{name: partial(model_checks, name) for name in MODELS},
    "t5-plan": plan_checks,
    "pytorch": pytorch_checks,
    "hls": lambda: (Check(*each) for each in hls.checks()),
    "firmware": lambda: (Check(*each) for each in firmware.checks()),
    "gguf-architectures": lambda: (Check(*each) for each in checkpoints.architectures()),
    "gguf-smollm2": lambda: (Check(*each) for each in checkpoints.types(checkpoints.SMOLLM2)),
    "gguf-gpt2": lambda: (Check(*each) for each in checkpoints.types(checkpoints.GPT2)),
    "gguf-mistakes": lambda: (Check(*each) for each in checkpoints.mistakes(checkpoints.SMOLLM2)),
    "gguf-tiny-plans": lambda: (Check(*each) for each in gguf_plans.tiny_checks()),
    "gguf-plans": lambda: (Check(*each) for each in gguf_plans.checks()),
    "quantised": lambda: (Check(*each) for each in checkpoints.libraries(checkpoints.SMOLLM2)),
    **{f"torch-{name}": partial(module_checks, name) for name in real_models.CASES},
}


def main(parts: list[str]) -> bool:
    checks = []
    for part in parts:
        print(f"Checking {part}", file=sys.stderr, flush=True)
        start, found = time.process_time(), [*PARTS[part]()]
        missed, seconds = sum(not check.met for check in found), time.process_time() - start
        print(f"{part} took {seconds:.0f} s of CPU, and missed {missed}", file=sys.stderr)
        checks += [(part, check) for check in found]
    rows = [[part, *check[:3], "ok" if check.met else "MISSED"] for part, check in checks]
    print_table(["Part", "Check", "Got", "Wanted", "Verdict"], rows)
    met = sum(check.met for _, check in checks)
    print(f"{met} of {len(checks)} checks are met.")
    return met == len(checks)


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(PARTS):
        sys.exit(f"unknown part {', '.join(sorted(unknown))}; choose from {', '.join(PARTS)}")
    sys.exit(0 if main(sys.argv[1:] or [*PARTS]) else 1)

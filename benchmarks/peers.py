"""`analyze` and `plan` beside the tools that people use for the same jobs.

The rows hold the times; the other figures are printed. Alone: `python -m benchmarks.peers`.
"""

import contextlib
import io
import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import onnx
from onnxconverter_common import auto_mixed_precision
from onnxruntime.transformers import float16  # onnxconverter-common's breaks MiniLM's casts
from polygraphy.json import save_json

import nnprec
from benchmarks.models import fetch
from benchmarks.timing import Row, fastest
from benchmarks.validate import digits, runtime_output
from nnprec.frontends.job import load_job
from nnprec.results import OutputResult

ROUNDS = 3
SEARCH_DIGITS = 3.7  # more than float16 alone keeps, so that there is something to search for

# A process's peak memory starts from its parent's, so a small parent runs the command.
LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=sys.stderr)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


class Cost(NamedTuple):
    seconds: float
    gigabytes: float


def command(program: str, *arguments: str | Path, prints: str) -> Cost:
    """`prints` shows that it finished: Polygraphy exits with 1 on a mismatch and a crash alike."""
    line = [sys.executable, "-c", LAUNCHER, Path(sys.executable).with_name(program), *arguments]
    done = subprocess.run(line, capture_output=True, text=True, check=True)
    if prints not in done.stderr:
        raise RuntimeError(f"{program} did not finish:\n{done.stderr[-2000:]}")
    seconds, peak = map(float, done.stdout.split())
    return Cost(seconds, peak * (1 if sys.platform == "darwin" else 1024) / 1e9)


def polygraphy_row(folder: Path, rounds: int = ROUNDS) -> Row:
    """The conversion is not timed. It clamps constants, and so does our run."""
    path, data = fetch("minilm")
    half, inputs, outputs = folder / "half.onnx", folder / "inputs.json", folder / "outputs.json"
    onnx.save(float16.convert_float_to_float16(onnx.load(path), keep_io_types=True), half)
    save_json([dict(np.load(data))], str(inputs))
    analysis = ["analyze", path, "--data", data, "--dtype=float16", "--set=clamp_constants=true"]
    marked = ["--onnxrt", "--onnx-outputs", "mark", "all", "--load-inputs", inputs]

    def theirs() -> Cost:
        first = command(
            "polygraphy", "run", path, *marked, "--save-outputs", outputs, prints="PASSED"
        )
        second = command(
            "polygraphy", "run", half, *marked, "--load-outputs", outputs, prints="Accuracy Summary"
        )
        return Cost(first.seconds + second.seconds, max(first.gigabytes, second.gigabytes))

    costs = [(command("nnprec", *analysis, prints=" keeps "), theirs()) for _ in range(rounds)]
    ours, peer = map(min, zip(*costs, strict=True))
    print(
        f"Peak memory on MiniLM: nnprec {ours.gigabytes:.2f} GB, Polygraphy {peer.gigabytes:.2f} GB"
    )
    return Row("analyze on MiniLM, the whole command", ours.seconds, "Polygraphy", peer.seconds, 2)


def converter_search(path: Path, data: Path, target: Path) -> int:
    """Returns its runs of a converted model. It judges them in ONNX Runtime, by our measure."""
    runs = 0

    def accurate(single: list[np.ndarray], mixed: list[np.ndarray]) -> bool:
        nonlocal runs
        runs += mixed is not single
        return np.array_equal(mixed, single) or digits(mixed[0], single[0], data) >= SEARCH_DIGITS

    with contextlib.redirect_stdout(io.StringIO()):
        model = auto_mixed_precision.auto_convert_mixed_precision(
            onnx.load(path), dict(np.load(data)), accurate, keep_io_types=True
        )
    onnx.save(model, target)
    return runs


def describe(tool: str, runs: int, mixed: Path, path: Path, data: Path) -> OutputResult:
    """Prices the dtypes that a file gives the original's layers, the same way for either tool."""
    dtypes = {x.name: x.declared for x in load_job(mixed, data=data).model.graph.layers}
    _, first, *others = (x.name for x in load_job(path, data=data).model.graph.layers)
    layers = {name: dtypes[name].name for name in (first, *others)} | {"input": dtypes[first].name}
    rules = mixed.with_suffix(".yaml")
    rules.write_text(json.dumps({"precision": {"dtype": "float32", "layers": layers}}))
    (run,) = nnprec.analyze(path, data=data, precision=rules).runs
    real = digits(runtime_output(mixed, data), runtime_output(path, data), data)
    print(
        f"{tool} on ResNet-18: {runs} runs; {run.bytes / 1e6:.1f} MB "
        f"(file {mixed.stat().st_size / 1e6:.1f} MB); {run.output.digits:.2f} digits simulated, "
        f"{real:.2f} in ONNX Runtime"
    )
    return run.output


def search_row(folder: Path, rounds: int = ROUNDS) -> Row:
    """Each side goes from the file to a mixed file. Ours must keep the digits that theirs does."""
    path, data = fetch("resnet18")
    ours, theirs = folder / "planned.onnx", folder / "converted.onnx"
    peer_seconds, runs = fastest(lambda: converter_search(path, data, theirs), rounds)
    kept = describe("onnxconverter-common", runs, theirs, path, data).worst_sample_digits
    options = {"dtype": "float16,float32", "min_digits": kept, "export": ours}
    seconds, report = fastest(lambda: nnprec.plan(path, data=data, **options), rounds)
    describe("nnprec", report.plan.simulations, ours, path, data)
    return Row(
        "plan on ResNet-18, with the export", seconds, "onnxconverter-common", peer_seconds, 1
    )


def rows() -> Iterator[Row]:
    with TemporaryDirectory() as folder:
        yield polygraphy_row(Path(folder))
        yield search_row(Path(folder))


if __name__ == "__main__":
    for row in rows():
        print(row, flush=True)

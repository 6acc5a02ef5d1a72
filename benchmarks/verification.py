"""How often `verify`, the suggested tolerance and Polygraphy's default one judge a run rightly.

`python -m benchmarks.verification [FIRST_SEED [NETWORKS]]`. It lists each run judged wrongly.
"""

import io
import sys
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from polygraphy.comparator import IterationResult, SimpleCompareFunc
from polygraphy.logger import G_LOGGER
from torch.nn import functional

import nnprec
from nnprec.numerics.arrays import Array
from tests.questions.verify.runtimes import Network, correct_runs, exact, mistaken_runs, network

FIRST_SEED, NETWORKS = 10_000, 90  # the limits were set on seeds under 10,000
DTYPES = ("float32", "float16", "bfloat16")


class TorchNetwork(torch.nn.Module):
    def __init__(self, net: Network, dtype: torch.dtype) -> None:
        super().__init__()
        self.layers = net.layers
        self.weights = {name: torch.tensor(x).to(dtype) for name, x in net.weights.items()}

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        values = {"input": x}
        for layer in self.layers:
            prefix = f"{layer['name']}."
            p = {k.removeprefix(prefix): w for k, w in self.weights.items() if k.startswith(prefix)}
            match layer["type"]:
                case "dense":
                    x = functional.linear(x, **p)
                case "conv2d":
                    x = functional.conv2d(x, **p)
                case "batch_norm":
                    x = functional.batch_norm(x, **p, eps=layer["eps"])
                case "layer_norm":
                    x = functional.layer_norm(x, p["weight"].shape, **p, eps=layer["eps"])
                case "rms_norm":  # as Hugging Face's models have it
                    scale = torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + layer["eps"])
                    x = p["weight"] * (x * scale).to(x.dtype)
                case "attention":
                    packed = functional.linear(x, p["in_proj_weight"], p["in_proj_bias"])
                    q, k, v = packed.reshape(-1, 6, 3, 2, 8).permute(2, 0, 3, 1, 4)
                    x = functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
                    x = functional.linear(x, p["out_proj.weight"], p["out_proj.bias"])
                case "add":
                    x = values[layer["inputs"][0]] + values[layer["inputs"][1]]
                case "flatten":
                    x = x.flatten(1)
                case "softmax" | "log_softmax":
                    x = getattr(functional, layer["type"])(x, -1)
                case "gelu_tanh":
                    x = functional.gelu(x, approximate="tanh")
                case activation:
                    x = getattr(functional, activation)(x)
            values[layer["name"]] = x
        return x


def library_runs(net: Network, dtype: str) -> Iterator[tuple[str, Array]]:
    x = torch.tensor(net.data).to(getattr(torch, dtype))
    module = TorchNetwork(net, x.dtype)
    yield "PyTorch", module(x).float().numpy()
    if dtype == "float32":
        file = io.BytesIO()
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(module, (x,), file, input_names=["x"], dynamo=False)
        session = onnxruntime.InferenceSession(file.getvalue(), providers=["CPUExecutionProvider"])
        yield "ONNX Runtime", session.run(None, {"x": net.data})[0]


def polygraphy_passes(actual: Array, reference: Array, **tolerance: float) -> bool:
    results = (IterationResult({"y": y.astype(np.float64)}) for y in (actual, reference))
    with G_LOGGER.verbosity(G_LOGGER.CRITICAL):
        return all(SimpleCompareFunc(**tolerance)(*results).values())


def main(first: int = FIRST_SEED, count: int = NETWORKS) -> None:
    torch.set_num_threads(1)
    rejections: dict[tuple[bool, str], list[tuple[bool, ...]]] = defaultdict(list)
    room = []
    for seed in range(first, first + count):
        net, dtype = network(seed), DTYPES[seed % len(DTYPES)]
        truth = exact(net)
        runs = [(True, f"NumPy, {name}", y) for name, y in correct_runs(net, dtype).items()]
        runs += [(True, name, y) for name, y in library_runs(net, dtype)]
        runs += [(False, name, y) for name, y in mistaken_runs(net, dtype, seed).items()]
        with tempfile.TemporaryDirectory() as folder:
            path = net.save(Path(folder))
            for correct, name, y in runs:
                report = nnprec.verify(path, dtype=dtype, outputs=y)
                if not (tolerance := report.runs[0].output.tolerance):
                    print(f"{seed}, {dtype}: left out, as it keeps under one digit")
                    break
                # Polygraphy's reading of a tolerance is stricter than numpy.allclose's.
                within = polygraphy_passes(y, truth, **vars(tolerance))
                if not correct:
                    within = np.allclose(y, truth, **vars(tolerance))
                verdicts = (not report.passed, not within, not polygraphy_passes(y, truth))
                rejections[correct, name].append(verdicts)
                if report.passed != correct or (correct and not within):
                    print(f"{seed}, {dtype}, {y.shape}, {name}, {within=}: {report.reason}")
                if correct and (error := np.abs(y - truth)).any():
                    room.append(1 / (error / (tolerance.atol + tolerance.rtol * abs(truth))).max())

    print("\n| Runs | Count | `verify` rejects | Suggested tolerance | Polygraphy's default |")
    print("|---|--:|--:|--:|--:|")
    for correct, title in ((True, "**All correct runs**"), (False, "**All mistakes**")):
        rows = {name: x for (kind, name), x in sorted(rejections.items()) if kind == correct}
        rows[title] = [verdicts for row in rows.values() for verdicts in row]
        for name, row in rows.items():
            print(f"| {name} | {len(row)} | {' | '.join(map(str, np.sum(row, 0)))} |")
    print(f"\nThe tolerance is {np.median(room):.1f} times what the median correct run needs.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

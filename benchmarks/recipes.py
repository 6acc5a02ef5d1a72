"""Each recipe's weights against those of the library that defines it, bit for bit.

`python -m benchmarks.recipes` prints how many values differ, and exits 1 if any does. It needs
torchao, gguf and bitsandbytes. The times are CPU times on one thread.
"""

import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import bitsandbytes.functional as bnb
import gguf
import numpy as np
import torch
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
from torchao.quantization import Float8Tensor, Int8Tensor, MappingType, PerBlock, PerRow, PerTensor
from torchao.quantization import quant_primitives as primitives

from nnprec.engine.executor import Executor
from nnprec.engine.model import Model, StoredSamples
from nnprec.engine.program import Program
from nnprec.engine.rounder import Rounder
from nnprec.graph.builder import Builder
from nnprec.graph.nodes import Role
from nnprec.numerics.arrays import Array
from nnprec.ops.linear import dense
from nnprec.precision.keys import Precision
from nnprec.reference.calibration import Calibration

Library = Callable[[torch.Tensor], torch.Tensor]
_WHOLE = 128  # every block divides it


class Case(NamedTuple):
    weights: str
    library: str
    quantize: Library


def fp8(granularity: object) -> Library:
    return lambda w: Float8Tensor.from_hp(w, granularity=granularity).dequantize()


def mx(element: object, mode: ScaleCalculationMode = ScaleCalculationMode.FLOOR) -> Library:
    return lambda w: MXTensor.to_mx(w, element, 32, mode).dequantize(torch.float32)


def nvfp4(w: torch.Tensor) -> torch.Tensor:
    outer = per_tensor_amax_to_scale(w.abs().max())
    return NVFP4Tensor.to_nvfp4(w, per_tensor_scale=outer).dequantize(torch.float32)


def affine(low: int, high: int, group: int, scale: torch.dtype, w: torch.Tensor) -> torch.Tensor:
    """torchao's primitives, for the formats that none of its ready-made tensors has on a CPU."""
    mapping = MappingType.SYMMETRIC if low else MappingType.ASYMMETRIC
    block, limits = (1, group or w.shape[1]), {"quant_min": low, "quant_max": high}
    step, zero = primitives.choose_qparams_affine(
        w, mapping, block, torch.int32, scale_dtype=scale, **limits
    )
    codes = primitives.quantize_affine(w, block, step.float(), zero, torch.int32, **limits)
    return primitives.dequantize_affine(codes, block, step.float(), zero, torch.int32, **limits)


def nf4(w: torch.Tensor) -> torch.Tensor:
    return bnb.dequantize_4bit(*bnb.quantize_4bit(w, blocksize=64, quant_type="nf4"))


def ggml(kind: gguf.GGMLQuantizationType) -> Library:
    return lambda w: torch.from_numpy(gguf.dequantize(gguf.quantize(w.numpy(), kind), kind))


CASES = [
    Case("int8", "torchao", partial(affine, -127, 127, 0, torch.float32)),
    Case("int8-dynamic", "torchao", lambda w: Int8Tensor.from_hp(w, PerRow()).dequantize()),
    Case("fp8", "torchao", fp8(PerTensor())),
    Case("fp8-dynamic", "torchao", fp8(PerRow())),
    Case("fp8-block", "torchao", fp8(PerBlock([128, 128]))),
    Case("mxfp8", "torchao", mx(torch.float8_e4m3fn, ScaleCalculationMode.RCEIL)),
    Case("{like: mxfp8, scale_rounding: floor}", "torchao", mx(torch.float8_e4m3fn)),
    Case("mxfp6", "torchao", mx("fp6_e2m3")),
    Case("mxfp4", "torchao", mx(torch.float4_e2m1fn_x2)),
    Case("nvfp4", "torchao", nvfp4),
    Case("int4", "torchao", partial(affine, -7, 7, 128, torch.float16)),
    Case("{element: uint4, group: 32}", "torchao", partial(affine, 0, 15, 32, torch.float32)),
    Case("nf4", "bitsandbytes", nf4),
    Case("q8_0", "gguf", ggml(gguf.GGMLQuantizationType.Q8_0)),
    Case("q4_0", "gguf", ggml(gguf.GGMLQuantizationType.Q4_0)),
]


def matrices() -> Iterator[tuple[str, Array]]:
    random = np.random.default_rng(0)
    normal = random.normal(0, 0.05, (1024, 2048))
    yield "normal", normal
    yield "bfloat16", torch.tensor(normal).bfloat16().float().numpy()  # many near ties
    halves = random.integers(-16, 17, (256, 512)) / 2
    yield "ties", halves * random.choice([1, 0.1, 127 / 8, 7 / 8, 3], (256, 1))
    sizes = 2.0 ** random.uniform(-20, 8, (256, 32))
    yield "ranges", random.standard_t(2, (256, 512)) * sizes.repeat(16, 1)
    yield "zeros", normal[:256, :512] * (random.random((2, 4)) < 0.5).repeat(128, 0).repeat(128, 1)
    yield "ragged", normal[:200, :150]


def ours(weights: str, matrix: Array) -> Callable[[], Array]:
    """Rounds the matrix as a simulation of a dense layer does."""
    builder, terms = Builder(), matrix.shape[1]
    x = builder.input("x", (1, terms))
    with builder.layer("fc", "dense"):
        y = builder.result(dense(x, builder.parameter("w", matrix)))
    model = Model("", builder.finish({"y": y}), StoredSamples({"x": np.ones((1, terms))}))
    precision = Precision({"dtype": "float32", "weights": weights})
    (table,) = Calibration(model, Program(model.graph), Executor()).tables([precision])
    (cast,) = (node for node in model.graph.nodes if node.role == Role.WEIGHTS)
    return lambda: Rounder(table.rules).constant_step(cast, [matrix.T]).T


def theirs(case: Case, matrix: Array) -> Array:
    """The libraries take only whole blocks, and zeros change no block's scale."""
    padded = np.pad(matrix, [(0, -length % _WHOLE) for length in matrix.shape])
    found = case.quantize(torch.from_numpy(padded)).numpy()[: len(matrix), : matrix.shape[1]]
    return np.where(np.isnan(found) & (matrix == 0), 0, found)  # torchao's fp8 divides 0 by 0


def seconds(run: Callable[[], object]) -> float:
    times = []
    for _ in range(3):
        start = time.process_time()
        run()
        times.append(time.process_time() - start)
    return min(times)


def main() -> int:
    torch.set_num_threads(1)
    inputs = {name: x.astype(np.float32) for name, x in matrices()}
    failed, timed = False, inputs["normal"]
    for case in CASES:
        misses = {
            name: int((ours(case.weights, x)() != theirs(case, x)).sum())
            for name, x in inputs.items()
        }
        failed |= any(misses.values())
        verdict = ", ".join(f"{n:,} differ in {name}" for name, n in misses.items() if n)
        own = seconds(ours(case.weights, timed))
        peer = seconds(partial(case.quantize, torch.from_numpy(timed)))
        print(
            f"{case.weights:38}{case.library:14}{own / timed.size * 1e9:5.1f} ns a weight, "
            f"{peer / own:4.1f}x  {verdict or 'equal'}"
        )
    print(f"{sum(x.size for x in inputs.values()):,} weights each: {', '.join(inputs)}")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())

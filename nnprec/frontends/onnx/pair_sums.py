"""Finds the products of codes that x86 processors without VNNI get wrong.

Their instruction for uint8 times int8 adds each two neighbouring products in 16 bits, and clips
that sum. ONNX Runtime uses it for the quantised operators, and for the products between
DequantizeLinear nodes, whose int8 activations it first shifts into uint8. The simulation adds
exactly, as other processors do, so the user is warned.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from nnprec.engine.effort import Allowance, affordable
from nnprec.engine.model import Model
from nnprec.engine.program import Program
from nnprec.frontends.onnx.lowering import OnnxLowering
from nnprec.frontends.onnx.network import OnnxNetwork, OnnxStep
from nnprec.frontends.shared.dtypes import Constant
from nnprec.numerics.arrays import Array, Shape
from nnprec.reference.arithmetic import FLOAT64
from nnprec.reference.runner import ReferenceRunner
from nnprec.reference.trace import outputs_of
from nnprec.results import Finding

_LIMITS = np.iinfo(np.int16)
_LARGEST_CODE = 255
_MOST_EVALUATIONS = 256
_MOST_PAIRS, _MOST_SUMS = 2**16, 2**22  # that are tried in one product

_DYNAMIC = ("DynamicQuantizeMatMul", "DynamicQuantizeLSTM")  # they make their own codes
# The position of the weights. The activations come first.
_KERNELS = {
    **dict.fromkeys(("MatMulInteger", "MatMulIntegerToFloat", "ConvInteger", "QAttention"), 1),
    **dict.fromkeys(("QLinearMatMul", "QLinearConv", "QGemm"), 3),
    **dict.fromkeys(_DYNAMIC, 1),
}
_FUSED = ("MatMul", "Gemm", "Conv")


@dataclass(frozen=True)
class _Product:
    step: OnnxStep
    codes: str  # the activations' value
    shifts_int8: bool
    axis: int  # of the activations, along which it sums
    firsts: Array  # of the pairs that could be clipped: the place of each on that axis
    pairs: Array  # and its two weights


def clipped_pair_sums(
    model: Model, network: OnnxNetwork, shapes: Mapping[str, Shape]
) -> list[Finding]:
    """One finding for them all. The model is the network's, for inputs of these shapes."""
    products = [x for x in _products(network) if len(x.firsts)]
    if not products:
        return []
    outputs = {**network.outputs, **{x.codes: x.codes for x in products}}
    lowered = OnnxLowering(replace(network, outputs=outputs), shapes, model.graph.rows, {})
    codes = _values(replace(model, graph=lowered.graph))
    clipped = [
        (product.step.name, count)
        for product in products
        if (count := _clipped(product, codes[product.codes], lowered.values[product.codes].dtype))
    ]
    if not clipped:
        return []
    layer = max(clipped, key=lambda x: x[1])[0]
    others = f", and in {len(clipped) - 1:,} more" if len(clipped) > 1 else ""
    finding = Finding(
        code="saturation",
        severity="warning",
        layer=layer,
        message=f"Pair sums of uint8 times int8 pass {_LIMITS.max:,} in this layer{others}. "
        "An x86 processor without VNNI clips them, and then keeps fewer digits than these.",
        remedy="For such a processor, quantise with reduce_range=True, or with uint8 weights.",
    )
    return [finding]


def _products(network: OnnxNetwork) -> Iterator[_Product]:
    restored = {x.outputs[0]: x.inputs[0] for x in network.steps if x.type == "DequantizeLinear"}
    varying = network.varying()
    for step in network.steps:
        if step.type in _KERNELS:
            codes, weights = step.inputs[0], step.inputs[_KERNELS[step.type]]
        elif step.type in _FUSED and all(name in restored for name in step.inputs[:2]):
            codes, weights = (restored[name] for name in step.inputs[:2])
        else:
            continue
        stored = network.constants.get(weights)
        if stored and stored.dtype == np.int8 and codes in varying:
            axis = 1 if "Conv" in step.type else 0 if step.attributes.get("transA") else -1
            yield _Product(step, codes, step.type in _FUSED, axis, *_risky_pairs(step, stored))


def _risky_pairs(step: OnnxStep, stored: Constant) -> tuple[Array, Array]:
    """Those that the largest codes would take past the limit, which takes equal signs."""
    weights = np.atleast_2d(stored.read().T).T
    if "Conv" in step.type:  # (results, channels, *kernel), of which channels are neighbours
        groups = step.attributes.get("group", 1)
        weights = np.moveaxis(weights.reshape(groups, -1, *weights.shape[1:]), 2, 1)
    else:
        weights = weights.T if step.attributes.get("transB") else np.moveaxis(weights, -2, 0)
        weights = weights[None]
    length = weights.shape[1]  # of each group's sum
    even, odd = weights[:, : length - 1 : 2], weights[:, 1::2]
    found = np.flatnonzero(np.abs(even + odd) * _LARGEST_CODE > _LIMITS.max)
    risky = np.unravel_index(found[:: len(found) // _MOST_PAIRS + 1], even.shape)
    return risky[0] * length + 2 * risky[1], np.stack([even[risky], odd[risky]])


def _values(model: Model) -> dict[str, Array]:
    """Of the outputs, for the first samples."""
    program, outputs = Program(model.graph), model.graph.outputs
    most = min(_MOST_EVALUATIONS, model.evaluations)
    count = affordable(Allowance.MATCHING, program.work, most, 1)
    feeds = [model.feed(range(i, i + 1)) for i in range(count)]
    found = [*outputs_of(ReferenceRunner(program, FLOAT64), feeds, outputs.values())]
    return {name: np.stack([x[i] for x in found]) for name, i in outputs.items() if i in found[0]}


def _clipped(product: _Product, values: Array, dtype: np.dtype[np.generic]) -> int:
    """How many sums are. The values have an axis of evaluations first."""
    if product.step.type in _DYNAMIC:
        low, high = min(values.min(), 0), max(values.max(), 0)
        values = (values - low) * _LARGEST_CODE / (high - low or 1)
    elif dtype == np.int8 and product.shifts_int8:
        values = values + 128
    elif dtype != np.uint8:
        return 0
    rows = np.moveaxis(values, product.axis + 1 if product.axis >= 0 else -1, -1)
    rows = rows.reshape(-1, rows.shape[-1])
    rows = np.rint(rows[:: len(rows) * len(product.firsts) // _MOST_SUMS + 1])
    sums = sum(rows[:, product.firsts + i] * product.pairs[i] for i in (0, 1))
    return int(np.count_nonzero((sums > _LIMITS.max) | (sums < _LIMITS.min)))

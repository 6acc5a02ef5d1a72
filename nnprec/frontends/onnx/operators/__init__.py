"""The supported operators. Importing a family's module enters its functions in `OPERATORS`."""

from nnprec.frontends.onnx.operators import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    casts,
    codes,
    constants,
    fused,
    fused_attention,
    grids,
    guarded,
    indexing,
    linear,
    logic,
    ml,
    movement,
    norms,
    packed_weights,
    quantised_products,
    quantised_steps,
    recurrent,
    reductions,
    resize,
    signals,
    transcendental,
    unrolled,
    windows,
)
from nnprec.frontends.onnx.operators.registry import OPERATORS

__all__ = ["OPERATORS"]

"""The supported operators. Importing a family's module enters its functions in `OPERATORS`."""

from nnprec.frontends.onnx.operators import (  # noqa: F401
    attention,
    codes,
    contrib,
    elementwise,
    linear,
    movement,
    quantised,
    recurrent,
    reductions,
    resampling,
)
from nnprec.frontends.onnx.operators.registry import OPERATORS

__all__ = ["OPERATORS"]

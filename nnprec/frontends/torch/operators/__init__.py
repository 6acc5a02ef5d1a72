"""Importing a file here registers its operators."""

from nnprec.frontends.torch.operators import (  # noqa: F401
    activations,
    arithmetic,
    complex,
    creation,
    fourier,
    indexing,
    linear,
    logic,
    losses,
    movement,
    norms,
    recurrent,
    reductions,
    resize,
    transcendental,
    windows,
)
from nnprec.frontends.torch.operators.registry import OPERATORS, lowering_of

__all__ = ["OPERATORS", "lowering_of"]

"""Importing a file here registers its operators."""

from nnprec.frontends.torch.operators import basic
from nnprec.frontends.torch.operators.registry import OPERATORS, lowering_of

__all__ = ["OPERATORS", "basic", "lowering_of"]

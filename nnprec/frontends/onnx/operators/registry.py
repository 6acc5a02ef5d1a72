"""ONNX's operators by name. `frontends/shared/registry.py` describes their signatures."""

from collections.abc import Sequence
from dataclasses import dataclass

from nnprec.frontends.shared.registry import Call, Registry

Floats = Sequence[float]
Names = Sequence[str]

MICROSOFT = "com.microsoft"  # the domain of ONNX Runtime's own operators

OPERATORS = Registry()
operator = OPERATORS.operator


@dataclass(frozen=True)
class VersionedCall(Call):
    opset: int


def plain_domain(domain: str) -> str:
    """The default one has two spellings."""
    return "" if domain == "ai.onnx" else domain


def qualified(domain: str, name: str) -> str:
    return f"{domain}.{name}" if plain_domain(domain) else name

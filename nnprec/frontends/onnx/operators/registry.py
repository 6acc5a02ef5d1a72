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


def qualified(domain: str, name: str) -> str:
    return name if domain in ("", "ai.onnx") else f"{domain}.{name}"

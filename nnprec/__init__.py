"""How many significant digits a neural network loses in a number format, where, and why."""

from typing import TYPE_CHECKING, Any

from nnprec.errors import UserError

if TYPE_CHECKING:
    from nnprec.api import (
        Analysis,
        Comparison,
        Planning,
        Training,
        Verdict,
        Verification,
        analyze,
        assert_close,
        assert_gradients_close,
        check,
        compare,
        plan,
        train,
        verify,
    )

__all__ = [
    "Analysis",
    "Comparison",
    "Planning",
    "Training",
    "UserError",
    "Verdict",
    "Verification",
    "analyze",
    "assert_close",
    "assert_gradients_close",
    "check",
    "compare",
    "plan",
    "train",
    "verify",
]


def __getattr__(name: str) -> Any:
    """The API is loaded on first use, so that `import nnprec` and `--help` answer at once."""
    if name not in __all__:
        raise AttributeError(f"module 'nnprec' has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module("nnprec.api"), name)


def __dir__() -> list[str]:
    return __all__

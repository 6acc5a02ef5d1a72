"""Recipes: dtypes that stand for several keys."""

from collections.abc import Mapping


def _both(format: str, storage: str) -> Mapping[str, str]:
    return {"storage": storage, "weights": format, "operands": format}


RECIPES: dict[str, Mapping[str, str]] = {
    "tf32": _both("tf32", "float32"),
    "fp8": _both("fp8", "bfloat16"),
    "fp8-dynamic": _both("fp8-dynamic", "bfloat16"),
    "fp8-block": _both("fp8-block", "bfloat16"),
    "mxfp8": _both("mxfp8", "bfloat16"),
    "mxfp6": _both("mxfp6", "bfloat16"),
    "mxfp4": _both("mxfp4", "bfloat16"),
    "nvfp4": _both("nvfp4", "bfloat16"),
    "int8": _both("int8", "float32"),
    "int8-dynamic": _both("int8-dynamic", "float32"),
    "w4a16": {"storage": "float16", "weights": "int4"},
    "nf4": {"storage": "bfloat16", "weights": "nf4"},
    "q8_0": {"storage": "float16", "weights": "q8_0"},
    "q4_0": {"storage": "float16", "weights": "q4_0"},
}

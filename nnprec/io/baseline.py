"""An earlier JSON report. Only the fields needed are read, so that old ones stay good."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nnprec.errors import UserError
from nnprec.io.files import reading

SCHEMA = 1
MAX_BYTES = 2**28


@dataclass(frozen=True)
class BaselineRun:
    digits: Mapping[str, float]  # by output
    shares: Mapping[str, float]  # of the error, by layer


@dataclass(frozen=True)
class Baseline:
    path: Path
    runs: Mapping[str, BaselineRun]  # by dtype


def read_baseline(path: Path, dtypes: list[str], outputs: Mapping[str, str]) -> Baseline:
    """The runs of these dtypes. `outputs` gives the layer that makes each of the model's."""
    with reading(path) as file:
        content = file.read(MAX_BYTES + 1)
    try:
        if len(content) > MAX_BYTES:
            raise UserError(f"a baseline may have at most {MAX_BYTES:,} bytes")
        report = json.loads(content)
        if report.get("schema", SCHEMA) > SCHEMA:
            cause = f"the baseline has schema {report['schema']}, and this nnprec reads {SCHEMA}"
            raise UserError(cause, hint="upgrade nnprec")
        return Baseline(path, {dtype: _run(report["runs"], dtype, outputs) for dtype in dtypes})
    except UserError as error:
        error.place = str(path)
        raise
    except json.JSONDecodeError as error:
        raise UserError(f"not valid JSON: {error.msg}", place=f"{path}:{error.lineno}") from None
    except (LookupError, TypeError, AttributeError, ValueError, OverflowError, RecursionError):
        hint = "`--report FILE.json` writes one"
        raise UserError("not a JSON report of nnprec", place=str(path), hint=hint) from None


def _run(runs: Any, dtype: str, outputs: Mapping[str, str]) -> BaselineRun:
    matching = [run for run in runs if run["dtype"] == dtype]
    if len(matching) != 1:
        found = ", ".join(run["dtype"] for run in runs) or "none"
        count = "several runs" if matching else "no run"
        raise UserError(f"the baseline has {count} of {dtype}", hint=f"its runs: {found}")
    [run] = matching
    tensors = {layer: tensor for tensor, layer in outputs.items()}
    digits = {
        output.get("tensor") or tensors.get(output["name"], output["name"]): output["digits"]
        for output in run.get("outputs") or [run["output"]]
    }
    if digits.keys() != outputs.keys():
        raise UserError(
            f"the baseline has other outputs: {', '.join(digits)}",
            hint=f"the model's are {', '.join(outputs)}",
        )
    for name, value in digits.items():
        if not _is_figure(value):
            hint = "write it again, without --no-measure"
            raise UserError(f"the baseline has no measured digits for '{name}'", hint=hint)
    shares = {layer["name"]: layer.get("error_share") for layer in run.get("layers") or ()}
    return BaselineRun(digits, {name: s for name, s in shares.items() if _is_figure(s)})


def _is_figure(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value) and value >= 0

"""An earlier JSON report. Only the fields needed are read, so that old ones stay good."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nnprec.engine.model import Model
from nnprec.errors import UserError
from nnprec.files import reading

SCHEMA = 1
MAX_BYTES = 2**28

_ORIGIN = re.compile(r"(?:Inputs|The values of '.*') were ((?:read from|drawn|all set) .*)\.")


@dataclass(frozen=True)
class BaselineRun:
    digits: Mapping[str, float]  # by output
    shares: Mapping[str, float]  # of the error, by layer


@dataclass(frozen=True)
class Baseline:
    path: Path
    runs: Mapping[str, BaselineRun]  # by dtype


def read_baseline(
    source: Path | Mapping[str, Any],
    dtypes: list[str],
    outputs: Mapping[str, str],
    model: Model | None = None,
) -> Baseline:
    """The runs of these dtypes, which must come from the model's samples.

    `outputs` gives the layer that makes each of the model's.
    """
    path = source if isinstance(source, Path) else Path("the baseline given")
    try:
        report = _read(source) if isinstance(source, Path) else source
        if report.get("schema", SCHEMA) > SCHEMA:
            cause = f"the baseline has schema {report['schema']}, and this nnprec reads {SCHEMA}"
            raise UserError(cause, hint="upgrade nnprec")
        if any(run.get("varied") for run in report["runs"]):
            cause = "the baseline comes from --vary, so its runs are of edited models"
            raise UserError(cause, hint="write one with analyze or check")
        runs = {dtype: _run(report["runs"], dtype, outputs) for dtype in dtypes}
        if model and (difference := _other_samples(report, model)):
            hint = "give the same --data, --samples and --seed, or write the baseline again"
            raise UserError(f"the baseline comes from other samples: {difference}", hint=hint)
        if model and bool(report.get("original")) != bool(model.original):
            which = "only the baseline has" if report.get("original") else "the baseline has not"
            hint = "give --original to both, or to neither"
            raise UserError(f"{which} been held against an original", hint=hint)
        return Baseline(path, runs)
    except UserError as error:
        error.place = str(path)
        raise
    except json.JSONDecodeError as error:
        raise UserError(f"not valid JSON: {error.msg}", place=f"{path}:{error.lineno}") from None
    except (LookupError, TypeError, AttributeError, ValueError, OverflowError, RecursionError):
        hint = "`--report FILE.json` writes one"
        raise UserError("not a JSON report of nnprec", place=str(path), hint=hint) from None


def _read(path: Path) -> Any:
    with reading(path) as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise UserError(f"a baseline may have at most {MAX_BYTES:,} bytes")
    return json.loads(content)


def _other_samples(report: Any, model: Model) -> str | None:
    """How they differ. A fingerprint decides; without one, whatever else was recorded does."""
    if (fingerprint := report.get("fingerprint")) and fingerprint == model.fingerprint:
        return None
    then, now = _origins(report.get("assumptions", ())), _origins(model.assumptions)
    if then and then != now:
        return f"its inputs were {' and '.join(then)}, but these were {' and '.join(now)}"
    if (count := report.get("samples", model.samples.count)) != model.samples.count:
        return f"it has {count:,}, and this run has {model.samples.count:,}"
    seed = report.get("seed", model.seed)
    if seed != model.seed and any(origin.startswith("drawn") for origin in now):
        return f"they were drawn with the seed {seed}, and these with {model.seed}"
    return "their values differ" if fingerprint else None


def _origins(assumptions: Iterable[str]) -> list[str]:
    """Where each input came from, such as "read from x.npy"."""
    found = filter(None, map(_ORIGIN.fullmatch, assumptions))
    return [re.sub(r"the first \S+ of the \S+ samples in ", "", each[1]) for each in found]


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

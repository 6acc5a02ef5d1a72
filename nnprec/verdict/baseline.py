"""An earlier JSON report. Only the fields needed are read, so that old ones stay good."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nnprec.engine.model import Model
from nnprec.errors import UserError, first_few
from nnprec.files import as_json, read_at_most
from nnprec.graph.noise import noise_fingerprint
from nnprec.results import InputOrigin, OutputResult, TrainingStep

SCHEMA = 1
MAX_BYTES = 2**28

# Reports from before `input_origins` have each only as a sentence among their assumptions.
_OLD_ORIGIN = re.compile(
    r"(?:Inputs|The values of '.*') were (read from|drawn from|drawn as|all set to) "
    r"(?:the first \S+ of the \S+ samples in )?(.*)\."
)


@dataclass(frozen=True)
class BaselineRun:
    digits: Mapping[str, Mapping[str, float]]  # by output, as `_digits` gives them
    shares: Mapping[str, float]  # of the error, by layer

    def compared(self, output: OutputResult) -> Iterator[tuple[str, float, float]]:
        """For each figure that both have: words for it, and its earlier and present digits."""
        then, now = self.digits[output.tensor], _digits(vars(output))
        return ((against, x, now[against]) for against, x in then.items() if against in now)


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
    report: Any = source
    if isinstance(source, Path):
        report = as_json(read_at_most(source, MAX_BYTES, "a baseline"), source)
    try:
        if report.get("schema", SCHEMA) > SCHEMA:
            cause = f"the baseline has schema {report['schema']}, and this nnprec reads {SCHEMA}"
            raise UserError(cause, hint="upgrade nnprec")
        if any(run.get("varied") for run in report["runs"]):
            cause = "the baseline comes from --vary, so its runs are of edited models"
            raise UserError(cause, hint="write one with analyze or check")
        if model:
            _require_same_step(report.get("step"), model.step)
        alone = len(dtypes) == len(report["runs"]) == 1  # a new plan may have another dtype
        own = [report["runs"][0] if alone else _run_of(report["runs"], x) for x in dtypes]
        runs = {dtype: _run(run, outputs) for dtype, run in zip(dtypes, own, strict=True)}
        if model:
            _require_same_reference(report, model)
        return Baseline(path, runs)
    except UserError as error:
        error.place = str(path)
        raise
    except (LookupError, TypeError, AttributeError, ValueError, OverflowError, RecursionError):
        hint = "`--report FILE.json` writes one"
        raise UserError("not a JSON report of nnprec", place=str(path), hint=hint) from None


def _require_same_step(then: Any, now: TrainingStep | None) -> None:
    """Another loss or batch size gives other gradients. The loss scale changes only their error."""
    if bool(then) != bool(now):
        cause = f"the baseline was made {'with' if then else 'without'} --gradients"
        raise UserError(cause, hint="give it to both, or to neither")
    for key in ("loss", "batch_size") if now else ():
        if then[key] != (own := getattr(now, key)):
            cause = f"the baseline's {key} is {then[key]}, and this run's is {own}"
            raise UserError(cause, hint="give the same `train:` keys, or write the baseline again")


def _require_same_reference(report: Any, model: Model) -> None:
    """Figures compare only if they were held against the same values."""
    if difference := _other_samples(report, model):
        hint = "give the same --data, --samples and --seed, or write the baseline again"
        raise UserError(f"the baseline comes from other samples: {difference}", hint=hint)
    if _has_another_input_error(report, model):
        hint = "declare the same `noise` and `quantize`, or write the baseline again"
        raise UserError("the baseline was made with another input error", hint=hint)
    if bool(report.get("original")) != bool(model.original):
        which = "only the baseline has" if report.get("original") else "the baseline has not"
        hint = "give --original to both, or to neither"
        raise UserError(f"{which} been held against an original", hint=hint)


def _other_samples(report: Any, model: Model) -> str | None:
    """How they differ. A fingerprint decides; without one, whatever else was recorded does."""
    if (fingerprint := report.get("fingerprint")) and fingerprint == model.fingerprint:
        return None
    origins = [note for note in model.assumptions if isinstance(note, InputOrigin)]
    then, now = _stored_origins(report), [f"{x.how} {x.what}" for x in origins]
    if then and then != now:
        return f"its inputs were {' and '.join(then)}, but these were {' and '.join(now)}"
    if (count := report.get("samples", model.given_samples)) != model.given_samples:
        return f"it has {count:,}, and this run has {model.given_samples:,}"
    seed = report.get("seed", model.seed)
    if seed != model.seed and any(origin.is_drawn for origin in origins):
        return f"they were drawn with the seed {seed}, and these with {model.seed}"
    return "their values differ" if fingerprint else None


def _stored_origins(report: Any) -> list[str]:
    if "input_origins" in report:
        return [f"{origin['how']} {origin['what']}" for origin in report["input_origins"]]
    sentences = map(_OLD_ORIGIN.fullmatch, report.get("assumptions", ()))
    return [" ".join(match.groups()) for match in sentences if match]


def _has_another_input_error(report: Any, model: Model) -> bool:
    """A report with no fingerprint of it shows only whether there was one."""
    now = noise_fingerprint(model.graph)
    if "input_error" in report:
        return bool(report["input_error"] != now)
    sources = [each["source"] for run in report["runs"] for each in run.get("sources") or ()]
    return bool(sources) and ("noise" in sources) != bool(now)


def _run_of(runs: Any, dtype: str) -> Any:
    matching = [run for run in runs if run["dtype"] == dtype]
    if len(matching) != 1:
        found = ", ".join(run["dtype"] for run in runs) or "none"
        count = "several runs" if matching else "no run"
        raise UserError(f"the baseline has {count} of {dtype}", hint=f"its runs: {found}")
    return matching[0]


def _run(run: Any, outputs: Mapping[str, str]) -> BaselineRun:
    tensors = {layer: tensor for tensor, layer in outputs.items()}
    named = {
        output.get("tensor") or tensors.get(output["name"], output["name"]): output
        for output in run.get("outputs") or [run["output"]]
    }
    if named.keys() != outputs.keys():
        raise UserError(
            f"the baseline has other outputs: {first_few([*named])}",
            hint=f"the model's are {first_few([*outputs])}",
        )
    for name, output in named.items():
        if not _is_figure(output["digits"]):
            hint = "write it again, without --no-measure"
            raise UserError(f"the baseline has no measured digits for '{name}'", hint=hint)
    shares = {layer["name"]: layer.get("error_share") for layer in run.get("layers") or ()}
    return BaselineRun(
        {name: _digits(output) for name, output in named.items()},
        {name: share for name, share in shares.items() if _is_figure(share)},
    )


def _digits(output: Mapping[str, Any]) -> dict[str, float]:
    """An output's error against each yardstick that it has, by the words for that.

    An offset hides an error from the plain digits. KL = (the logits' error)^2 / 2, so one digit is
    a factor of 100 in it.
    """
    found = {"": output["digits"]}
    error, spread, divergence = map(output.get, ("rms_error", "spread", "kl_divergence"))
    if error and spread and _is_figure(error) and _is_figure(spread):
        found[" against its spread"] = math.log10(spread) - math.log10(error)
    if divergence and _is_figure(divergence):
        found[" by its KL divergence"] = -math.log10(2 * divergence) / 2
    return found


def _is_figure(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value) and value >= 0

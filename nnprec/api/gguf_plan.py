"""`nnprec.plan` of a GGUF file, for a given size."""

import math
import re
from dataclasses import replace
from decimal import Decimal
from numbers import Integral
from pathlib import Path

from nnprec.api.options import (
    File,
    Options,
    checked_reports,
    dtype_words,
    file_or_lines,
    output_path,
    several,
)
from nnprec.config.file import Config
from nnprec.config.overrides import input_with
from nnprec.engine.executor import silent
from nnprec.errors import UserError, require
from nnprec.files import check_writable, move_atomically, scratch_folder
from nnprec.precision.keys import Precision
from nnprec.questions.plan.results import Plan
from nnprec.report.planning import Planning
from nnprec.results import ReferenceCheck, Violation

_OPTIONS = "dtype", "text", "tokens", "samples", "seed", "report", "progress"
_NUMBER = r"(?:\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})(?:e\+?\d{1,2})?"
_SIZE = re.compile(rf"({_NUMBER}) *(?:([kmgt])(i?))?(?:b|bytes?)?", re.IGNORECASE)
# As reports print a count. Before a unit, a comma might be a decimal point.
_GROUPED = re.compile(r"\d{1,3}(?:[,_]\d{3})+(?: *bytes)?")
_CHECK_HINT = "to hold the exported file to a budget, run check on it with --original"


def checked_bytes(given: object) -> int:
    """Such as 4,500,000,000, 4.5e9, 4.5GB or 4.2GiB."""
    count = 0
    if isinstance(given, str) and _GROUPED.fullmatch(given.strip()):
        given = re.sub("[,_]", "", given)
    if isinstance(given, str) and (match := _SIZE.fullmatch(given.strip())):
        number, prefix, binary = match.groups()
        power = " kmgt".index((prefix or " ").lower())
        count = int(Decimal(number) * (1024 if binary else 1000) ** power)
    elif isinstance(given, Integral | float) and given is not True and math.isfinite(given):
        count = int(given)
    if count < 1:
        cause = f"expected a size such as 4.5GB, 900MiB or 5000000, not {given}"
        raise UserError(cause, place="--max-bytes")
    return count


def plan_gguf(
    path: Path,
    config: Config,
    max_bits: float | None,
    max_bytes: int | None,
    export: File | None,
    options: Options,
    others: dict[str, object],
) -> Planning:
    """`config` names the file at `path`. `others` are the options that only other plans take."""
    reports = checked_reports(options)
    _refuse_others(config, options, others)
    export = output_path(export, "--export", ".gguf")
    counts = {key: options.get(key) for key in ("tokens", "samples")}
    input = input_with(config.input, None, file_or_lines(options.get("text")), **counts)
    seed = config.with_options(seed=options.get("seed")).seed
    for package in ("gguf", "torch", "transformers"):
        require("gguf", "reading GGUF files", str(path), package)
    from nnprec.frontends.torch.huggingface.gguf_file import GgufFile
    from nnprec.frontends.torch.huggingface.gguf_settings import configuration
    from nnprec.questions.plan.llama_cpp.programs import require_programs
    from nnprec.questions.plan.llama_cpp.sizes import Sizes, parsed_types

    types = parsed_types([x.removeprefix("torch.") for x in dtype_words(options.get("dtype"))])
    file = GgufFile.opened(path)
    if any(tensor.is_quantised for tensor in file.tensors.values()):
        hint = "give the F32, F16 or BF16 file that it was made from"
        raise UserError("this file is quantised already", place=str(path), hint=hint)
    configuration(file)  # refuses other architectures, whose sizes would be guesses
    protected = [*file.parts, *(x for x in (config.input.text, input.text) if isinstance(x, Path))]
    for each in filter(None, (*reports, export)):
        check_writable(each, protected)

    sizes = Sizes.of(file, types)
    parameters = sum(sizes.parameters.values())
    most = max_bytes or int(Decimal(str(max_bits)) * parameters / 8)
    report = Planning(
        name=config.name or file.name,
        seed=seed,
        fan_in_rule=None,
        reference=ReferenceCheck(kind="none", verified_digits=0.0),
        runs=[],
        plan=None,
        budget=[f"max_bytes {max_bytes:,}" if max_bytes else f"max_bits {max_bits:g}"],
        violations=[],
        precision=Precision({}),
        max_bits=max_bits,
        max_bytes=most,
    )
    if sizes.smallest > most:
        report = replace(report, violations=[_too_small(report, sizes.smallest, parameters)])
    else:
        if input.text is None:
            hint = "give some with --text FILE, like that which the model will see"
            raise UserError("a plan needs text", place=str(path), hint=hint)
        require_programs()
        from nnprec.questions.plan.llama_cpp.search import FileSearch

        with scratch_folder(beside=export) as folder:
            search = FileSearch(sizes, input, seed, folder, options.get("progress") or silent)
            found = search.plan(most)
            if export:
                move_atomically(found.path, export, protected)
        report = replace(report, plan=_exported(found.plan, export), samples=search.pieces.count)
    for each in reports:
        report.save(each)
    return report


def _refuse_others(config: Config, options: Options, others: dict[str, object]) -> None:
    foreign = {key: x for key, x in {**options, **others}.items() if key not in _OPTIONS}
    given = {f"--{key.replace('_', '-')}": x for key, x in foreign.items()}
    given |= {f"{key}:": getattr(config, key) for key in ("budget", "precision", "original")}
    given["input.data:"] = config.input.data
    for place, value in given.items():
        if value is not False and several(value):
            hint = _CHECK_HINT if place in ("--min-digits", "--budget", "budget:") else None
            raise UserError("this has no place in a GGUF file's plan", place=place, hint=hint)


def _too_small(report: Planning, smallest: int, parameters: int) -> Violation:
    bits = 8 * smallest / parameters
    enough = math.ceil(bits * 100) / 100  # so that it will do as the next limit
    rule = "max_bytes" if report.max_bits is None else "max_bits"
    return Violation(
        dtype="gguf",
        layer=report.name,
        rule=rule,
        criterion=rule,
        value=smallest if report.max_bits is None else bits,
        limit=report.max_bits or report.max_bytes,
        blame=None,
        message=f"The smallest file takes {smallest:,} bytes, or {enough:g} bits a weight",
    )


def _exported(plan: Plan, export: Path | None) -> Plan:
    if export is None or plan.gguf is None:
        return plan
    return replace(plan, gguf=replace(plan.gguf, file=str(export)))

"""`nnprec.plan`."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Unpack

from nnprec.api.firmware import CExport
from nnprec.api.gguf_plan import checked_bytes, plan_gguf
from nnprec.api.options import (
    File,
    ModelSource,
    Options,
    dtype_words,
    model_source,
    output_path,
    paths,
    refuse_options,
    settings,
)
from nnprec.api.task import Task
from nnprec.config.document import as_path
from nnprec.config.file import GgufName, own_config
from nnprec.config.overrides import Settings, after_set
from nnprec.engine.heap import tidying_up
from nnprec.errors import UserError
from nnprec.files import write_atomically
from nnprec.frontends.recipes import PLAN_MARK, is_idle
from nnprec.frontends.shared.needs import Needs
from nnprec.graph.nodes import Graph
from nnprec.precision.keys import DECLARED, Precision
from nnprec.questions.plan.request import FIXED, Rules, WordRequest, kept_rules, keys_by_layer
from nnprec.questions.plan.results import TF32_OFF, precision_yaml
from nnprec.report.assumptions import budget_terms, worded
from nnprec.report.document import visible
from nnprec.report.planning import Planning
from nnprec.results import Limit

_PLAN_DTYPES = ("float16", "float32")
# One runtime, llama.cpp, loads all of these together.
_BITS_DTYPES = ("float32", "float16", "q8_0", "q4_0")
_EXPORT_DTYPES = ("float32", "float16", "bfloat16")
_C_WORDS = (8, 16, 32)  # any other length would take the next of these in memory
_ACCUMULATOR_BITS = range(8, 65)


@tidying_up
def plan(
    model: ModelSource,
    *,
    min_digits: float | None = None,
    budget: Settings | None = None,
    max_bits: float | None = None,
    max_bytes: int | str | None = None,
    word_lengths: str | int | Sequence[int] | None = None,
    accumulator_bits: int | None = None,
    out: File | Sequence[File] | None = None,
    export: File | None = None,
    **options: Unpack[Options],
) -> Planning:
    """The mix of dtypes with the fewest bytes that meets the budget. `.plan` is None if none.

    With `max_bits`, it is the most accurate mix with at most so many bits a weight on average.
    A GGUF file takes `max_bytes` too, and gets llama.cpp's types, in the file that `export` names.
    With `dtype="fixed"` it chooses fixed-point formats, among the `word_lengths` if any are given.
    No product or partial sum then needs more than `accumulator_bits`, and `export` writes C.
    """
    refuse_options(options, "plan", "gradients", "train")
    fixed = _is_fixed(options.get("dtype"))
    if max_bits is not None:
        max_bits = _checked_bits(max_bits, fixed)
    if max_bytes is not None:
        max_bytes = checked_bytes(max_bytes)
    if max_bits and max_bytes:
        raise UserError("give --max-bits or --max-bytes, and not both")
    source = model_source(model)
    is_pipe = isinstance(source, Path) and source.is_fifo()  # which can be read only once
    own = own_config(source) if (max_bits or max_bytes) and not is_pipe else None
    if own and isinstance(own.module, GgufName):
        others: dict[str, object] = {"min_digits": min_digits, "budget": budget, "out": out}
        others |= {"word_lengths": word_lengths, "accumulator_bits": accumulator_bits}
        return plan_gguf(own.module.file, own, max_bits, max_bytes, export, options, others)
    _refuse_gguf_options(max_bytes, export)
    outs = [output_path(path, "--out", ".yaml", ".yml", ".json") for path in paths(out, "--out")]
    for_hls = [path for path in outs if path and path.suffix.lower() == ".json"]
    export = output_path(export, "--export", *((".c", ".onnx") if fixed else (".onnx", ".c")))
    c_files = CExport.at(export) if export and export.suffix.lower() == ".c" else None
    accumulator_bits = _checked_accumulator(accumulator_bits, fixed, c_files is not None)
    if c_files and word_lengths is None:
        word_lengths = _C_WORDS
    if fixed:
        options = {**options, "dtype": None}
    elif word_lengths is not None:
        raise UserError("word lengths need --dtype fixed", place="--word-lengths")
    elif for_hls:
        cause = "the file's name must end in .yaml"
        hint = ".json is for hls4ml's settings, which need --dtype fixed"
        raise UserError(cause, place=str(for_hls[0]), hint=hint)
    if fixed and export and not c_files:
        hint = "--export NAME.c writes C, and --out FILE.json writes settings for hls4ml"
        raise UserError("ONNX has no fixed-point types", place="--export", hint=hint)
    needs = Needs(() if fixed else (*_PLAN_DTYPES, *_BITS_DTYPES), adds=True, verdict=True)
    if max_bits is not None:
        needs = replace(needs, is_settled=partial(_cannot_fit, max_bits))
    writes = [*outs, *(c_files.paths if c_files else [export])]
    task = Task.load(model, options, writes=writes, budget=budget, needs=needs)
    if c_files:
        c_files.refuse_other_files()
    gate = task.budget(min_digits)
    if not gate and max_bits is None:
        hint = "give --min-digits, --budget or --max-bits"
        if isinstance(source, Path) and source.suffix.lower() == ".gguf":
            hint = "give the size of the file that you want, with --max-bytes or --max-bits"
        raise UserError("there is no budget to plan for", hint=hint)
    task.refuse_unfit_for_verdict()
    from nnprec.questions.plan.firmware import for_firmware  # loads numba
    from nnprec.questions.plan.hls4ml import for_hls4ml, hls_config

    graph, given = task.job.model.graph, task.job.precisions(_PLAN_DTYPES)[0]
    asked = after_set(None, settings(options.get("set")))
    kept = kept_rules(given.layers, asked.layers or {})
    candidates: list[Precision] | WordRequest
    if fixed:
        candidates = WordRequest.of(given.keys, word_lengths, keys_by_layer(kept, graph))
        if for_hls:
            candidates = for_hls4ml(graph, candidates)
        if accumulator_bits:
            candidates = for_firmware(graph, candidates, accumulator_bits)
    else:
        defaults = _defaults(task, max_bits, export)
        candidates = _candidates(task, defaults, kept, export is not None)
    from nnprec.questions.plan.plan import find_plan

    with task.setup() as setup:
        found = find_plan(task.job.model, candidates, gate, setup, max_bits)
    if found.plan and c_files:
        firmware = c_files.write(task, found.precision, found.report)
        found = replace(found, plan=replace(found.plan, firmware=firmware))
    elif found.plan and export is not None and task.job.onnx:
        from nnprec.frontends.onnx.export import export_mixed

        clamp = found.precision.keys.get("clamp_constants", False)
        dtypes = {name: str(dtype) for name, dtype in found.plan.layers.items()}
        export_mixed(task.job.onnx, dtypes, export, task.job.files, clamp_constants=clamp)
    limits = gate.limits() if max_bits is None else [Limit("max_bits", max_bits), *gate.limits()]
    terms = budget_terms(limits)
    comment = visible(f"{PLAN_MARK}, for {', '.join(terms)}.")
    if found.plan and found.plan.without_tf32:
        comment += f" It needs {TF32_OFF}."
    for path in filter(None, outs):
        if found.plan and path in for_hls:
            write_atomically(path, hls_config(graph, found.precision, found.plan.accumulators))
        elif found.plan:
            write_atomically(path, precision_yaml(found.precision, comment))
    extras: dict[str, Any] = {
        "plan": found.plan,
        "violations": found.violations,
        "precision": found.precision,
        "fixed_point": fixed,
        "max_bits": max_bits,
    }
    return task.finish(Planning(**worded(found.report), **extras, budget=terms))


def _refuse_gguf_options(max_bytes: int | None, export: File | None) -> None:
    if max_bytes:
        hint = "for this model, give --max-bits"
        raise UserError("only a GGUF file's size can be planned", place="--max-bytes", hint=hint)
    if export is not None and as_path(export, "--export").suffix.lower() == ".gguf":
        cause = "a GGUF file is made from another, and for a given size"
        hint = "as in: nnprec plan model.gguf --text FILE --max-bytes 4.5GB --export small.gguf"
        raise UserError(cause, place="--export", hint=hint)


def _is_fixed(dtypes: object) -> bool:
    names = {word.lower() for word in dtype_words(dtypes)}
    if FIXED in names and len(names) > 1:
        cause = "`fixed` stands for every fixed-point format, and cannot be mixed with other dtypes"
        raise UserError(cause, place="--dtype")
    return FIXED in names


def _checked_accumulator(given: object, fixed: bool, exporting: bool) -> int | None:
    """C's own widest integers set the limit of a plan that is exported."""
    if not fixed and (exporting or given is not None):
        place = "--export" if exporting else "--accumulator-bits"
        raise UserError("a plan for C needs --dtype fixed", place=place)
    if given is None:
        return _ACCUMULATOR_BITS[-1] if exporting else None
    if isinstance(given, bool) or not isinstance(given, Integral) or given not in _ACCUMULATOR_BITS:
        cause = f"must be from {_ACCUMULATOR_BITS[0]} to {_ACCUMULATOR_BITS[-1]}, not {given}"
        raise UserError(cause, place="--accumulator-bits")
    return int(given)


def _checked_bits(given: object, fixed: bool) -> float:
    if isinstance(given, bool) or not isinstance(given, Real) or not 0 < float(given) < math.inf:
        raise UserError(f"must be a finite number above 0, not {given}", place="--max-bits")
    if fixed:
        hint = "list formats, as in --dtype q4.4,q4.12, or give --dtype fixed a budget"
        raise UserError("`fixed` finds the fewest bits by itself", place="--max-bits", hint=hint)
    return float(given)


def _cannot_fit(max_bits: float, graph: Graph, precisions: Sequence[Precision]) -> bool:
    """The candidates will be among these precisions, so `find_plan` will then refuse too. With
    layer rules that need not hold, since a plan drops some of them.
    """
    from nnprec.questions.plan.max_bits import too_few_bits

    has_rules = any(precision.layers for precision in precisions)
    return not has_rules and too_few_bits(graph, precisions, max_bits) is not None


def _defaults(task: Task, max_bits: float | None, export: object) -> Sequence[str]:
    if max_bits is None:
        return _PLAN_DTYPES
    from nnprec.questions.plan.max_bits import has_parameters

    graph = task.job.model.graph
    if not has_parameters(graph):
        raise UserError("the model has no weights", place="--max-bits")
    return _PLAN_DTYPES if export else [x for x in _BITS_DTYPES if not is_idle(x, graph)]


def _candidates(
    task: Task, defaults: Sequence[str], kept: Rules, exporting: bool
) -> list[Precision]:
    """A plan takes the place of the file's dtype, if it has only one."""
    precisions = task.job.precisions(defaults)
    if len(precisions) == 1 and not task.dtype_given:
        precisions = precisions[0].in_dtypes([precisions[0].dtype, *defaults])
    task.refuse_undeployable(precisions, "plan")
    if "storage" in precisions[0].keys or any(p.dtype == DECLARED for p in precisions):
        raise UserError(
            "a plan chooses the formats, so `storage` and `declared` have no place in it"
        )
    if exporting:
        _require_exportable(task, precisions, kept)
    return [Precision(precision.keys, kept) for precision in precisions]


def _require_exportable(task: Task, precisions: Sequence[Precision], kept: Rules) -> None:
    if not task.job.onnx:
        raise UserError("only an ONNX model can be exported", place="--export")
    keys = {key for each in (precisions[0].keys, *kept.values()) for key in each}
    if own := keys & {"storage", "weights", "operands"}:
        cause = f"an exported layer has one dtype, so `{min(own)}` cannot be set apart"
        raise UserError(cause, place="--export")
    dtypes = [x.dtype for x in precisions] + [x["dtype"] for x in kept.values() if "dtype" in x]
    for dtype in dtypes:
        if dtype not in _EXPORT_DTYPES:
            hint = f"choose among {', '.join(_EXPORT_DTYPES)}"
            raise UserError(f"cannot export {dtype}", place="--export", hint=hint)
    from nnprec.frontends.onnx.export import check_exportable

    check_exportable(task.job.onnx)

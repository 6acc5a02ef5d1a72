"""`nnprec.verify`."""

import dataclasses
from collections.abc import Callable, Mapping
from os import PathLike
from typing import Any, Unpack

from nnprec.api.options import (
    Arrays,
    ModelSource,
    Options,
    file_or_arrays,
    model_source,
    refuse_options,
    settings,
)
from nnprec.api.task import Task
from nnprec.config.document import as_path, is_array
from nnprec.config.file import Config, ModuleSource, names_module, own_config
from nnprec.config.overrides import after_set
from nnprec.data.arrays import is_table
from nnprec.engine.heap import tidying_up
from nnprec.errors import UserError, require
from nnprec.frontends.shared.needs import Needs
from nnprec.precision.keys import Precision
from nnprec.precision.modes import mode_of
from nnprec.questions.verify.observed import load_observed
from nnprec.report.verification import Verification, hints_for

_IN_TRAINING = (
    "The deployed module is in training mode, and was run as in eval(). Call eval() where you "
    "deploy it, or its dropout and batch norms will give other results."
)


@tidying_up
def verify(
    model: ModelSource, *, outputs: Arrays | Callable[..., Any], **options: Unpack[Options]
) -> Verification:
    """Whether a runtime's outputs are those of a correct implementation. A bug is a result.

    `outputs` may also be the deployed PyTorch module, or a function of tensors, which is then run.
    """
    if outputs is None:
        raise UserError("there is nothing to verify", place="outputs")
    refuse_options(options, "verify", "scheduler", "gradients", "train")
    if callable(outputs) and not isinstance(outputs, type):
        return _of_module(model, outputs, options)
    path = as_path(outputs, "outputs") if isinstance(outputs, str | PathLike) else None
    if path and names_module(str(path)) and (source := own_config(path).module):
        return _of_module(model, source, options)
    return _of_arrays(model, path or outputs, options)


def _of_arrays(model: ModelSource, outputs: object, options: Options) -> Verification:
    task = Task.load(model, options, reads=[outputs], needs=Needs(module_outputs=True))
    job, precision = task.job, _only_precision(task)
    is_nested = isinstance(outputs, Mapping | list | tuple) or dataclasses.is_dataclass(outputs)
    if job.config.module is not None and is_nested:
        from nnprec.frontends.torch.model.user_model import named_outputs

        named = named_outputs(outputs, is_array)
        outputs = outputs if named.keys().isdisjoint(job.model.graph.outputs) else named
    given = file_or_arrays(outputs, "outputs")
    assert given is not None
    from nnprec.questions.analyze.dump import named_values
    from nnprec.questions.verify.verify import verify

    observed, not_judged = load_observed(given, job, named_values(job.model.graph))
    with task.setup() as setup:
        report, arrays, devices = verify(job.model, precision, observed, setup)
    advice = hints_for(report, arrays, is_table(given))
    return task.finish(Verification.of(report, arrays, not_judged, advice, explained_by=devices))


def _of_module(model: ModelSource, source: ModuleSource, options: Options) -> Verification:
    require("torch", "running a deployed module", "outputs")
    from nnprec.frontends.torch.real_run.deployed import Deployed
    from nnprec.questions.verify.verify import noiseless, verify_module

    own = own_config(model_source(model))
    seed = own.with_options(seed=options.get("seed")).seed  # both files then draw the same weights
    deployed = Deployed.load(source, seed, options.get("device"))
    # Each dtype that is left open costs a trace.
    if not (own.precision or any(options.get(x) for x in ("dtype", "precision", "set"))):
        options = {**options, "dtype": deployed.dtype}
    runs_pytorch = bool(deployed.model.modules) or _autocasts(own, options)
    if deployed.on_cpu and runs_pytorch and not _names_device(own, options):
        options = {**options, "device": "cpu"}
    needs = Needs([deployed.dtype] if deployed.dtype else [], module_outputs=True)
    task = Task.load(model, options, reads=[getattr(source, "file", None)], needs=needs)
    precision = _only_precision(task, deployed.dtype)

    exact, data = noiseless(task.job.model), task.job.config.input.data
    with task.setup() as setup:
        found = deployed.record(exact, data, mode_of(precision.keys), setup.executor.progress)
        report, arrays, devices = verify_module(exact, precision, found.arrays, setup)
    if any(module.training for module in deployed.model.modules.values()):
        report = dataclasses.replace(report, assumptions=[*report.assumptions, _IN_TRAINING])
    advice = hints_for(report, arrays, text=False)
    result = Verification.of(report, arrays, found.not_judged, advice, found.unmatched, devices)
    return task.finish(result)


def _autocasts(own: Config, options: Options) -> bool:
    dtypes = options.get("dtype") or (own.precision and own.precision.dtype)
    return "autocast" in str(dtypes).lower()


def _names_device(own: Config, options: Options) -> bool:
    block = after_set(own.precision, settings(options.get("set")))
    return bool(options.get("device") or block.device)


def _only_precision(task: Task, default: str | None = None) -> Precision:
    precision, *others = (
        task.job.precisions([default] if default else []) or task.chosen_precisions()
    )
    if others:
        raise UserError("outputs come from one dtype", hint="choose it with --dtype")
    task.refuse_undeployable([precision], "verify")
    return precision

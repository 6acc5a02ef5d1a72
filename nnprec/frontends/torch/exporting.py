"""Runs torch.export on a stand-in for the model, in one mode."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import cache
from typing import Any

import torch

from nnprec.errors import DtypeError, UserError
from nnprec.frontends.torch.autocast import autocast
from nnprec.frontends.torch.borrowing import borrowed
from nnprec.frontends.torch.kernels import KernelTrace, Result
from nnprec.frontends.torch.model import Running, TorchModel
from nnprec.frontends.torch.process import TURN, quiet, uncompiled, unfused, unvalidated
from nnprec.frontends.torch.reading import is_random, is_understood, read_trace
from nnprec.frontends.torch.stand_in import StandIn
from nnprec.frontends.torch.writes import IN_PLACE, unseen_writes

_VALUE_HINT = "its steps and shapes must not depend on the inputs' values: torch.where may help"


def trace(model: TorchModel, inputs: Mapping[str, Result], mode: str, record: bool) -> KernelTrace:
    """`record` asks for each module's outputs too."""
    for path, module in model.modules.items():
        _refuse_untraceable(module, path, model.place)
    running, where = model.running(mode), "" if mode == model.base_mode else f" in {mode}"
    examples = tuple(
        torch.zeros(x.shape, dtype=running.input_type(name, x.dtype), device="cpu")
        for name, x in inputs.items()
    )
    with TURN, quiet(), unfused(), unvalidated(), uncompiled(), ExitStack() as stack:
        try:
            loan = stack.enter_context(borrowed(model))
            stand_in = StandIn(model, loan, [*inputs], running.dtype, record)
            program = _exported(stand_in, examples, running)
        except UserError:
            raise
        except (Exception, SystemExit) as error:
            by_value = "DataDependent" in type(error).__name__
            hint = _VALUE_HINT if by_value else None
            failure = model.failure(f"the model cannot be traced{where}", error, hint)
            if where and not by_value:
                hint = "choose other dtypes with --dtype"
                failure = DtypeError(failure.cause, place=failure.place, hint=hint)
            raise failure from None
        return read_trace(program, stand_in, model, [*inputs], (running.floats, running.autocast))


def _refuse_untraceable(module: Any, path: str, place: str) -> None:
    name = f"'{path}'" if path else "the module"
    if isinstance(module, torch.jit.ScriptModule):
        hint = "give the module it was made from"
        raise UserError(f"{name} is TorchScript", place=place, hint=hint)
    if any(map(torch.nn.parameter.is_lazy, (*module.parameters(False), *module.buffers(False)))):
        raise UserError(f"{name} is lazy, and has no weights yet", place=place, hint="call it once")


def _exported(stand_in: StandIn, examples: tuple[Any, ...], running: Running) -> Any:
    """With only operators that can be read, as far as PyTorch can split the others."""
    with autocast(running.autocast, running.cuda):
        program = torch.export.export(stand_in, examples, strict=False)
    twins = unseen_writes(program)
    if not all(is_understood(twins.get(node, node.target)) for node in _calls(program)):
        with autocast(running.autocast, running.cuda, filter(_is_composite, _decompositions())):
            return program.run_decompositions(dict(_decompositions()))
    for node, twin in twins.items():  # a second trace would give these other types
        node.target, node.meta[IN_PLACE] = twin, True
    return program


def _calls(program: Any) -> Iterator[Any]:
    for module in program.graph_module.modules():
        yield from (node for node in module.graph.nodes if node.op == "call_function")


def _is_composite(operator: Any) -> bool:
    """Whether eager PyTorch, too, runs it as other operators."""
    return bool(torch._export.utils._is_cia_op(operator))


@cache
def _decompositions() -> Mapping[Any, Any]:
    """PyTorch's own, for all the operators that have no lowering here."""
    every = {
        **torch._decomp.decomposition_table,
        **torch.export.default_decompositions().materialize(),
    }
    return {
        operator: function
        for operator, function in every.items()
        if isinstance(operator, torch._ops.OpOverload)
        and not is_understood(operator)
        and not is_random(operator)
        and not operator._schema.is_mutable  # those are made functional first
    }

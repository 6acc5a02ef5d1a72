"""Runs torch.export on a stand-in for the model, in one mode."""

import io
import logging
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import (
    AbstractContextManager,
    contextmanager,
    nullcontext,
    redirect_stderr,
    redirect_stdout,
)
from functools import cache
from threading import RLock
from typing import Any

import torch

from nnprec.errors import UserError
from nnprec.frontends.shared.dtypes import is_float
from nnprec.frontends.torch.autocast import autocast
from nnprec.frontends.torch.kernels import KernelTrace, Result
from nnprec.frontends.torch.model import TorchModel
from nnprec.frontends.torch.reading import is_random, is_understood, read_trace
from nnprec.frontends.torch.stand_in import StandIn
from nnprec.frontends.torch.writes import IN_PLACE, unseen_writes
from nnprec.precision.keys import AUTOCAST, DECLARED
from nnprec.precision.modes import ON_CPU

_TURN = RLock()  # tracing changes PyTorch's global state
_VALUE_HINT = "its steps and shapes must not depend on the inputs' values: torch.where may help"


def base_mode(model: TorchModel) -> str:
    """The one that says what function the model computes."""
    return "float64" if _own_type(model) == torch.float64 else "float32"


def trace(model: TorchModel, inputs: Mapping[str, Result], mode: str, record: bool) -> KernelTrace:
    """`record` asks for each module's outputs too."""
    policy = AUTOCAST.get(mode.removesuffix(ON_CPU))
    dtype = None if mode == DECLARED else getattr(torch, "float32" if policy else mode)
    examples = tuple(_example(x, dtype or _own_type(model)) for x in inputs.values())

    def context(composites: Iterable[Any] = ()) -> AbstractContextManager[None]:
        cuda = not mode.endswith(ON_CPU)
        return autocast(getattr(torch, policy), cuda, composites) if policy else nullcontext()

    with _TURN, quiet(), torch.no_grad(), torch.random.fork_rng([]), unfused():
        try:
            stand_in = StandIn(model, [*inputs], dtype, record)
            with context():
                program = torch.export.export(stand_in, examples, strict=False)
            twins = unseen_writes(program)
            if all(is_understood(twins.get(node, node.target)) for node in _calls(program)):
                for node, twin in twins.items():  # a second trace would give these other types
                    node.target, node.meta[IN_PLACE] = twin, True
            else:
                with context(filter(_is_composite, _decompositions())):
                    program = program.run_decompositions(dict(_decompositions()))
        except UserError:
            raise
        except Exception as error:
            by_value = "DataDependent" in type(error).__name__
            where = "" if mode == base_mode(model) else f" in {mode}"
            hint = _VALUE_HINT if by_value else where and "choose other dtypes with --dtype"
            raise model.failure(f"the model cannot be traced{where}", error, hint or None) from None
        floats = dtype or _own_type(model), policy and getattr(torch, policy)
        return read_trace(program, stand_in, model, [*inputs], floats)


def _own_type(model: TorchModel) -> Any:
    parameters = (x for module in model.modules.values() for x in module.parameters(False))
    return next((x.dtype for x in parameters if x.is_floating_point()), None)


def _example(like: Result, floats: Any) -> Any:
    own = getattr(torch, like.dtype.name)
    return torch.zeros(like.shape, dtype=(floats or own) if is_float(like.dtype) else own)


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


@contextmanager
def unfused() -> Iterator[None]:
    """nn.Transformer's layers would otherwise hide all their kernels in one operator."""
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


@contextmanager
def quiet() -> Iterator[None]:
    """A failing export prints its whole graph, and a model's prints would show fake tensors."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        sink = io.StringIO()
        with warnings.catch_warnings(action="ignore"), redirect_stdout(sink), redirect_stderr(sink):
            yield
    finally:
        logging.disable(before)

"""Runs torch.export in one mode, on a stand-in: the borrowed model, with blanks for its weights."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any
from unittest.mock import patch

import torch
from torch.fx._lazy_graph_module import _use_lazy_graph_module
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from nnprec.errors import DtypeError, UserError
from nnprec.frontends.torch.kernels import INPUT, KernelTrace, Result, Value
from nnprec.frontends.torch.model.autocast import autocast
from nnprec.frontends.torch.model.borrowing import Borrowed, Hooks, Intercepting, borrowed, plainly
from nnprec.frontends.torch.model.user_model import (
    TURN,
    Running,
    TorchModel,
    call,
    current_line,
    named_outputs,
    parameters_of,
)
from nnprec.frontends.torch.tracing.patches import fix_frequencies, fix_routing
from nnprec.frontends.torch.tracing.reading import (
    IN_PLACE,
    LINE,
    NARROWS_TO,
    ProgramReader,
    is_random,
    is_understood,
)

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
    with TURN, plainly(), _unvalidated(), _without_debugging_aids(), ExitStack() as stack:
        try:
            loan = stack.enter_context(borrowed(model))
            stand_in = _StandIn(model, loan, [*inputs], running.dtype, record)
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
        return _read(program, stand_in, model, [*inputs], running)


class _Notes:
    """What a stand-in learns. Export would undo any change to a module's own attributes."""

    def __init__(self, loan: Borrowed) -> None:
        self.loan = loan
        self._originals: dict[StorageWeakRef, tuple[str, Any]] = {}  # by their blanks' storage
        self.outputs: list[str] = []
        self.recorded: dict[str, Any] = {}  # the modules' inputs and outputs

    def blank(self, name: str, tensor: Any, dtype: Any) -> Any:
        """What stands for one of the user's tensors. It is never written, so takes no memory."""
        blank = torch.empty(tensor.shape, dtype=dtype, device="cpu")
        original = self.loan.state.lasting(tensor)
        self._originals[StorageWeakRef(blank.untyped_storage())] = name, original
        return blank

    def original(self, tensor: Any) -> tuple[str, Any]:
        """The name and the tensor that a blank stands for. Any other has no name."""
        if not torch.is_tensor(tensor) or tensor.layout != torch.strided:
            return "", tensor
        unnamed = "", self.loan.state.lasting(tensor)
        return self._originals.get(StorageWeakRef(tensor.untyped_storage()), unnamed)

    def record(self, name: str, tensor: Any, maker: str) -> None:
        """It takes a copy, since a later step may change the tensor in place."""
        self.recorded[name] = tensor.clone()


class _StandIn(torch.nn.Module):  # type: ignore[misc]
    """Takes the inputs in order, and gives a flat list: the outputs, and then the modules' own."""

    def __init__(
        self, model: TorchModel, loan: Borrowed, inputs: Sequence[str], dtype: Any, record: bool
    ) -> None:
        """With no `dtype`, tensors keep their types. `record` asks for the modules' outputs."""
        super().__init__()
        self.notes = _Notes(loan)
        self._inputs, self._fixed, self._takes = inputs, model.fixed, parameters_of(model)
        loan.move(dtype, "cpu", self.notes.blank)
        self.model: Any = model.function
        hooks = Hooks(self.notes.record)
        for path, module in model.modules.items():
            fix_routing(module)
            fix_frequencies(module)
            if path and record:
                hooks.attach(path, module)

    def forward(self, *tensors: Any) -> list[Any]:
        inputs = dict(zip(self._inputs, tensors, strict=True))
        with (
            Intercepting(_noting_lines),
            Intercepting(_through_data),
            self.notes.loan.following(tracing=True),
        ):
            returned = call(partial(self.model, **self._fixed), self._takes, inputs)
        outputs = named_outputs(returned)
        self.notes.outputs += outputs
        return [*outputs.values(), *self.notes.recorded.values()]


def _refuse_untraceable(module: Any, path: str, place: str) -> None:
    name = f"'{path}'" if path else "the module"
    if isinstance(module, torch.jit.ScriptModule):
        hint = "give the module it was made from"
        raise UserError(f"{name} is TorchScript", place=place, hint=hint)
    if any(map(torch.nn.parameter.is_lazy, (*module.parameters(False), *module.buffers(False)))):
        raise UserError(f"{name} is lazy, and has no weights yet", place=place, hint="call it once")


@contextmanager
def _unvalidated() -> Iterator[None]:
    """A distribution checks its arguments' values, which a trace does not have."""
    kind = torch.distributions.Distribution
    before = kind._validate_args
    kind.set_default_validate_args(False)
    try:
        yield
    finally:
        kind.set_default_validate_args(before)


@contextmanager
def _without_debugging_aids() -> Iterator[None]:
    """Export's records for people to read are slow to make, and nobody would see them."""
    with (
        patch.object(torch.fx.config, "do_not_emit_stack_traces", True),
        patch.object(logging.getLogger("torch.__trace"), "handlers", []),  # pytest adds some
        _use_lazy_graph_module(True),  # which writes no Python code for a graph until it is run
    ):
        yield


def _exported(stand_in: _StandIn, examples: tuple[Any, ...], running: Running) -> Any:
    """With only operators that can be read, as far as PyTorch can split the others."""
    with autocast(running.autocast, running.cuda):
        program = torch.export.export(stand_in, examples, strict=False)
    twins = _unseen_writes(program)
    if not all(is_understood(twins.get(node, node.target)) for node in _calls(program)):
        return _decomposed(program, running)
    for node, twin in twins.items():  # a second trace would give these other types
        node.target, node.meta[IN_PLACE] = twin, True
    return program


def _decomposed(program: Any, running: Running) -> Any:
    utils = torch._export.utils
    composites = filter(utils._is_cia_op, _decompositions())  # eager PyTorch splits these too
    with (
        autocast(running.autocast, running.cuda, composites),
        # It would list all its operators again for each namespace.
        patch.object(utils, "_materialize_cpp_cia_ops", cache(utils._materialize_cpp_cia_ops)),
    ):
        return program.run_decompositions(dict(_decompositions()))


def _read(
    program: Any, stand_in: _StandIn, model: TorchModel, inputs: Sequence[str], running: Running
) -> KernelTrace:
    reader, names = ProgramReader(model, running), iter(inputs)
    tensors = dict(stand_in.named_parameters(remove_duplicate=False))
    tensors |= dict(stand_in.named_buffers(remove_duplicate=False))
    placeholders = [node for node in program.graph.nodes if node.op == "placeholder"]
    leaves: list[Value | None] = []
    for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True):
        if spec.kind.name == "TOKEN":  # it orders operators that have side effects
            leaves.append(None)
        elif spec.target is None:
            leaves.append(reader.leaf(node, INPUT, {"name": next(names)}))
        else:  # a parameter that is also kept in a list comes as a constant
            tensor = tensors.get(spec.target, program.constants.get(spec.target))
            leaves.append(reader.stored(node, *stand_in.notes.original(tensor)))
    specs = program.graph_signature.output_specs
    returned = zip(reader.read(program.graph_module, leaves), specs, strict=True)
    values = [value for value, spec in returned if spec.kind.name == "USER_OUTPUT"]
    count = len(stand_in.notes.outputs)
    return KernelTrace(
        reader.kernels,
        dict(zip(stand_in.notes.outputs, values[:count], strict=True)),
        dict(zip(stand_in.notes.recorded, values[count:], strict=True)),
    )


def _calls(program: Any) -> Iterator[Any]:
    for module in program.graph_module.modules():
        yield from (node for node in module.graph.nodes if node.op == "call_function")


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


def _noting_lines(function: Any, args: Any, kwargs: Any) -> Any:
    """Gives each node its line. Export's own stack traces have only functions named `forward`."""
    result, tracing = function(*args, **kwargs), get_proxy_mode()
    if tracing is None:
        return result
    for node in reversed(tracing.tracer.graph.nodes):
        if LINE in node.meta.get("custom", ()):
            break
        line = current_line() if node.op == "call_function" else ""
        narrow = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
        node.meta["custom"] = {LINE: line, NARROWS_TO: narrow}
    return result


def _through_data(function: Any, args: Any, kwargs: Any) -> Any:
    """A trace loses sight of `x.data`, by which older code constrains its weights."""
    if getattr(function, "__self__", None) is not torch.Tensor.data:
        return function(*args, **kwargs)
    tensor, *assigned = args
    return tensor.copy_(*assigned) if assigned else tensor.detach()


def _unseen_writes(program: Any) -> dict[Any, Any]:
    """For each write that nothing else sees, as in `x += y`, the operator that makes a new tensor.

    PyTorch can make any program functional, but that takes a second, slower trace.
    """
    twins, nodes = {}, [*program.graph.nodes]
    places = {node: place for place, node in enumerate(nodes)}
    last_read: dict[StorageWeakRef, int] = {}  # through any of the views made so far
    for place, node in enumerate(nodes):
        storages = _storages(node)
        twin = _functional_twin(node.target)
        if twin and all(last_read.get(storage) == place for storage in storages):
            twins[node] = twin
        read = max(map(places.__getitem__, node.users), default=place)
        for storage in storages:
            last_read[storage] = max(last_read.get(storage, 0), read)
    return twins


def _storages(node: Any) -> list[StorageWeakRef]:
    tensors = filter(torch.is_tensor, tree_leaves(node.meta.get("val")))
    return [StorageWeakRef(x.untyped_storage()) for x in tensors if torch._C._has_storage(x)]


def _functional_twin(target: Any) -> Any:
    if not isinstance(target, torch._ops.OpOverload) or torch.Tag.inplace_view in target.tags:
        return None
    if target.namespace != "aten" or not target._schema.is_mutable or target._opname[-1] != "_":
        return None
    twin = getattr(getattr(torch.ops.aten, target._opname[:-1], None), target._overloadname, None)
    return twin if twin and _signature(twin) == _signature(target) else None


def _signature(operator: Any) -> list[str]:
    """Only a keyword's name matters."""
    arguments = operator._schema.arguments
    return [f"{x.type} {x.name}" if x.kwarg_only else str(x.type) for x in arguments]

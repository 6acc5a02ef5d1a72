"""Traces a model in one mode, on a stand-in: the borrowed model, with blanks for its weights."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any
from unittest.mock import patch

import torch

from nnprec.errors import DtypeError, UserError
from nnprec.frontends.torch.kernels import INPUT, KernelTrace, Result, Value
from nnprec.frontends.torch.model.borrowing import (
    Borrowed,
    Hooks,
    Intercepting,
    borrowed,
    plainly,
    with_autograd_if_asked,
)
from nnprec.frontends.torch.model.user_model import TURN, Running, TorchModel, for_batch
from nnprec.frontends.torch.private import (
    FakeTensorMode,
    StorageWeakRef,
    fake_config,
    fx_config,
    lazy_graph_modules,
)
from nnprec.frontends.torch.tracing.differentiating import differentiated, is_counter
from nnprec.frontends.torch.tracing.exporting import exported, recorded
from nnprec.frontends.torch.tracing.patches import fix_frequencies, fix_routing
from nnprec.frontends.torch.tracing.reading import ProgramReader, TracedProgram
from nnprec.frontends.torch.tracing.recording import Unusual

_BY_VALUE = "DataDependent", "DynamicOutputShape"  # in the names of PyTorch's errors
_VALUE_HINT = "its steps and shapes must not depend on the inputs' values: torch.where may help"


def trace(model: TorchModel, inputs: Mapping[str, Result], mode: str, record: bool) -> KernelTrace:
    """`record` asks for each module's outputs too."""
    for path, module in model.modules.items():
        _refuse_untraceable(module, path, model.place)

    def quickly_if_possible(model: TorchModel) -> KernelTrace:
        with suppress(Unusual):
            return _traced(model, inputs, mode, record, quick=True)
        return _traced(model, inputs, mode, record, quick=False)

    return with_autograd_if_asked(model, quickly_if_possible)


def _traced(
    model: TorchModel, inputs: Mapping[str, Result], mode: str, record: bool, quick: bool
) -> KernelTrace:
    running, where = model.running(mode), "" if mode == model.base_mode else f" in {mode}"
    exports = not (quick or model.needs_autograd)
    # As in export, code that asks a fake tensor for its memory must raise, and not read address 0.
    with TURN, fake_config.patch(fake_tensor_allow_unsafe_data_ptr_access=not quick):
        fakes = nullcontext() if exports else FakeTensorMode(allow_non_fake_inputs=True)
    with torch.inference_mode(False), fakes:
        examples = tuple(
            torch.zeros(x.shape, dtype=running.input_type(name, x.dtype), device="cpu")
            for name, x in inputs.items()
        )
    with TURN, plainly(), _unvalidated(), _without_debugging_aids(), ExitStack() as stack:
        try:
            notes = _Notes(stack.enter_context(borrowed(model)), fakes, model.needs_autograd)
            stand_in = _StandIn(model, notes, [*inputs], running.dtype, record)
            if model.needs_autograd:
                program = differentiated(stand_in, model, examples, running, fakes, quick)
            elif quick:
                program = recorded(stand_in, model, examples, running, fakes)
            else:
                program = exported(stand_in, model, examples, running)
        except (Exception, SystemExit) as error:
            if quick:  # PyTorch's own tracer may do better, or else says why not
                raise Unusual from None
            if isinstance(error, UserError):
                raise
            by_value = any(word in type(error).__name__ for word in _BY_VALUE)
            hint = _VALUE_HINT if by_value else None
            failure = model.failure(f"the model cannot be traced{where}", error, hint)
            if where and not by_value:
                hint = "choose other dtypes with --dtype"
                failure = DtypeError(failure.cause, place=failure.place, hint=hint)
            raise failure from None
        return _read(program, notes, model, [*inputs], running)


class _Notes:
    """What a stand-in learns. Export would undo any change to a module's own attributes."""

    def __init__(self, loan: Borrowed, fakes: Any, counts: bool) -> None:
        """Blanks are made in the context `fakes`. If it `counts`, counters keep their values."""
        self.loan, self._fakes, self._counts = loan, fakes, counts
        self._originals: dict[StorageWeakRef, tuple[str, Any]] = {}  # by their blanks' storage
        self.outputs: list[str] = []
        self.recorded: dict[str, Any] = {}  # the modules' inputs and outputs

    def blank(self, name: str, tensor: Any, dtype: Any) -> Any:
        """What stands for one of the user's tensors. It is never written, so takes no memory."""
        if self._counts and is_counter(tensor):
            return tensor.to("cpu", copy=True)
        with self._fakes:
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
        self, model: TorchModel, notes: _Notes, inputs: Sequence[str], dtype: Any, record: bool
    ) -> None:
        """With no `dtype`, tensors keep their types. `record` asks for the modules' outputs."""
        super().__init__()
        self.notes, self._inputs, self._source = notes, inputs, model
        notes.loan.move(dtype, "cpu", notes.blank)
        self.model: Any = model.function
        hooks = Hooks(notes.record)
        for path, module in model.modules.items():
            fix_routing(module)
            fix_frequencies(module)
            if path and record:
                hooks.attach(path, module)

    def forward(self, *tensors: Any) -> list[Any]:
        inputs, fixed = dict(zip(self._inputs, tensors, strict=True)), self._source.fixed
        fixed = for_batch(fixed, tensors[0]) if self._source.step else fixed
        with Intercepting(_through_data):
            outputs = self.notes.loan.run(inputs, fixed, tracing=True)
        self.notes.outputs += outputs
        return [*outputs.values(), *self.notes.recorded.values()]


def _read(
    program: TracedProgram,
    notes: _Notes,
    model: TorchModel,
    inputs: Sequence[str],
    running: Running,
) -> KernelTrace:
    reader, names = ProgramReader(model, running), iter(inputs)
    placeholders = [node for node in program.module.graph.nodes if node.op == "placeholder"]
    leaves: list[Value | None] = []
    for node, leaf in zip(placeholders, program.leaves, strict=True):
        if leaf is INPUT:
            leaves.append(reader.leaf(node, INPUT, {"name": next(names)}))
        else:
            leaves.append(None if leaf is None else reader.stored(node, *notes.original(leaf)))
    count = len(notes.outputs)
    values = reader.read(program.module, leaves)[program.first_output :]
    return KernelTrace(
        reader.kernels,
        dict(zip(notes.outputs, values[:count], strict=True)),
        dict(zip(notes.recorded, values[count:], strict=True)),
    )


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
        patch.object(fx_config, "do_not_emit_stack_traces", True),
        patch.object(logging.getLogger("torch.__trace"), "handlers", []),  # pytest adds some
        lazy_graph_modules(True),  # which writes no Python code for a graph until it is run
    ):
        yield


def _through_data(function: Any, args: Any, kwargs: Any) -> Any:
    """A trace loses sight of `x.data`, by which older code constrains its weights."""
    if getattr(function, "__self__", None) is not torch.Tensor.data:
        return function(*args, **kwargs)
    tensor, *assigned = args
    return tensor.copy_(*assigned) if assigned else tensor.detach()

"""Traces a function that differentiates, such as a training step, below PyTorch's autograd.

The backward pass then consists of PyTorch's own kernels, with their roundings and their NaNs, and
of the code of the user's `autograd.Function`s.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch

from nnprec.engine.model import LOSS
from nnprec.frontends.torch.kernels import INPUT
from nnprec.frontends.torch.model.autocast import autocast
from nnprec.frontends.torch.model.borrowing import Intercepting
from nnprec.frontends.torch.model.user_model import Running, TorchModel, current_line
from nnprec.frontends.torch.private import (
    TorchDispatchMode,
    current_autograd_node,
    dynamo_config,
    get_proxy_mode,
    is_fake,
    make_fx,
    next_sequence_number,
    tree_leaves,
    without_dispatch_modes,
)
from nnprec.frontends.torch.tracing.reading import BACKWARD, LINE, MODULE, TracedProgram
from nnprec.frontends.torch.tracing.recording import DEVICE, Recording, annotate
from nnprec.frontends.torch.tracing.simplifying import decompositions, simplified_in_place

_Notes = Mapping[str, Any]  # a node's `custom` ones
_joined = torch.ops.aten.alias  # which gives autograd a node at which gradients meet
_CASTS = {
    getattr(torch.Tensor, name)
    for name in ("to", "type", "type_as", "half", "bfloat16", "float", "double")
}


def differentiated(
    stand_in: Any,
    model: TorchModel,
    examples: Sequence[Any],
    running: Running,
    fakes: Any,
    quick: bool,
) -> TracedProgram:
    """The examples, and the stand-in's parameters and buffers, are tensors of the mode `fakes`."""
    stored = [x for x in (*stand_in.parameters(), *stand_in.buffers()) if not is_counter(x)]
    origins = _Origins(model)

    def run(*tensors: Any) -> Any:
        with origins, Intercepting(_joining_at_casts), Intercepting(_filling_by_choice):
            return stand_in(*tensors[: len(examples)])

    compiled_runs = dynamo_config.patch(error_on_nested_fx_trace=False)  # as it was written
    with autocast(running.autocast, running.cuda, splits_all=True), fakes, compiled_runs:
        if quick:
            recording = Recording(fakes, decompositions())
            program = recording.program(partial(run, *examples), examples, stored)
        else:
            module = make_fx(run, decompositions())(*examples, *stored)
    if not quick:
        leaves = [*(INPUT for _ in examples), *stored, *_lift_constants(module, fakes)]
        program = TracedProgram(module, leaves)
    if simplified_in_place(program.module):
        return program
    module = _functional(program.module, fakes)
    return TracedProgram(module, [*program.leaves, *_lift_constants(module, fakes)])


def is_counter(x: Any) -> bool:
    """Training code may read a real integer, such as a count of steps, so the trace computes it."""
    return x.numel() == 1 and not (x.is_floating_point() or x.is_complex() or is_fake(x))


def _joining_at_casts(function: Any, args: Any, kwargs: Any) -> Any:
    """Autograd adds up the gradients of a cast's result before it adds those of its operand.

    A cast to the same type must do so too. Otherwise each mode would group the terms in its own
    way, and a mix of modes would count some twice. A functional such as `rms_norm` may cast its
    operands inside, where that cannot be seen.
    """
    if getattr(function, "__module__", "") == "torch.nn.functional" and not kwargs.get("inplace"):
        joined = [_joined(x) if torch.is_tensor(x) and x.grad_fn else x for x in args]
        result = function(*joined, **kwargs)
        return args[0] if args and result is joined[0] else result
    result = function(*args, **kwargs)
    idle = function in _CASTS and result is args[0] and result.requires_grad
    return _joined(result) if idle else result


def _filling_by_choice(function: Any, args: Any, kwargs: Any) -> Any:
    """The backward pass of `x[mask] = row` would pick rows, whose number a trace cannot know."""
    if function is torch.Tensor.__setitem__ and all(map(torch.is_tensor, args)):
        x, mask, row = args
        if (
            mask.dtype == torch.bool
            and row.requires_grad
            and row.ndim <= (rest := x.ndim - mask.ndim)
        ):
            x.copy_(torch.where(mask.reshape(*mask.shape, *[1] * rest), row, x))
            return None
    return function(*args, **kwargs)


class _Origins(TorchDispatchMode):  # type: ignore[misc]
    """Notes each node's module and line. A backward step has those of the step that it undoes."""

    def __init__(self, model: TorchModel) -> None:
        super().__init__()
        self._is_step = model.step is not None
        self._running: list[tuple[str, Any]] = [("", None)]  # each in some node's backward step
        self._forward: dict[int, _Notes] = {}  # by autograd's number for the step
        for path, module in model.modules.items():
            module.register_forward_pre_hook(partial(self._enter, path), prepend=True)
            module.register_forward_hook(self._leave, always_call=True)

    def _enter(self, path: str, *_: Any) -> None:
        self._running.append((path, current_autograd_node()))

    def _leave(self, *_: Any) -> None:
        self._running.pop()

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator is DEVICE:
            return operator(*args)
        tensors = [*filter(torch.is_tensor, tree_leaves(args))]
        if tensors and all(map(is_counter, tensors)):
            with without_dispatch_modes():
                return operator(*args, **kwargs or {})
        result = operator(*args, **kwargs or {})
        annotate(get_proxy_mode(), self._notes)
        return result

    def _notes(self) -> _Notes:
        (path, entered_in), undone = self._running[-1], current_autograd_node()
        in_loss = self._is_step and len(self._running) == 1 and undone is None
        notes: dict[str, Any] = {
            MODULE: LOSS if in_loss else path,
            LINE: "" if in_loss else current_line(),
        }
        if undone is not entered_in:  # or else a checkpoint is running this module again
            own = self._forward.get(undone._sequence_nr(), notes)
            notes = {MODULE: own[MODULE], LINE: notes[LINE] or own[LINE]}
        in_forward = len(self._running) > 1 and self._running[1][1] is None
        notes[BACKWARD] = self._is_step and undone is not None and not in_forward
        self._forward.setdefault(next_sequence_number() - 1, notes)
        return notes


def _lift_constants(module: Any, fakes: Any) -> list[Any]:
    """Tensors that the code made or found become further inputs, so that writes to them show."""
    graph, inputs = module.graph, dict[str, Any]()
    first = next(node for node in graph.nodes if node.op != "placeholder")
    attributes = [node for node in graph.nodes if node.op == "get_attr"]
    for node in attributes:
        if node.target not in inputs:
            with graph.inserting_before(first):
                inputs[node.target] = new = graph.placeholder(f"lifted{len(inputs)}")
            new.meta = {**node.meta, "val": fakes.from_tensor(getattr(module, node.target))}
        node.replace_all_uses_with(inputs[node.target])
    for node in attributes:
        graph.erase_node(node)
    return [getattr(module, name) for name in inputs]


def _functional(module: Any, fakes: Any) -> Any:
    """A second trace, in which each write makes a new tensor."""
    values = (node.meta["val"] for node in module.graph.nodes if node.op == "placeholder")
    with fakes, torch.no_grad():
        examples = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype) for x in values]

        def run(*tensors: Any) -> Any:  # on copies, so that no write to an input is traced
            return _Replay(module).run(*(x.clone() for x in tensors))

        return make_fx(torch.func.functionalize(run), decompositions())(*examples)


class _Replay(torch.fx.Interpreter):  # type: ignore[misc]
    def run_node(self, node: Any) -> Any:
        result = super().run_node(node)
        annotate(get_proxy_mode(), lambda: node.meta.get("custom", {}))
        return result

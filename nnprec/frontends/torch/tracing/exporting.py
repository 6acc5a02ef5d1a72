"""Traces a forward pass with torch.export, which keeps operators such as `linear` whole."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any
from unittest.mock import patch

import torch

from nnprec.frontends.torch.kernels import INPUT
from nnprec.frontends.torch.model.autocast import RECURRENT, autocast
from nnprec.frontends.torch.model.borrowing import Intercepting
from nnprec.frontends.torch.model.user_model import Running, current_line
from nnprec.frontends.torch.private import export_utils, get_proxy_mode, is_fake, scoped_library
from nnprec.frontends.torch.tracing.reading import LINE, NARROWS_TO, TracedProgram
from nnprec.frontends.torch.tracing.simplifying import decompositions, simplified_in_place

_KEY = "AutogradCPU"  # at which a composite operator is split into its steps


def exported(stand_in: Any, examples: tuple[Any, ...], running: Running) -> TracedProgram:
    """With only operators that can be read, as far as PyTorch can split the others."""
    stand_in.forward = Intercepting(_noting_lines).around(stand_in.forward)
    with autocast(running.autocast, running.cuda), _one_step_for_all():
        program = torch.export.export(stand_in, examples, strict=False)
    if not simplified_in_place(program.graph_module):
        program = _decomposed(program, running)
    tensors = dict(stand_in.named_parameters(remove_duplicate=False))
    tensors |= dict(stand_in.named_buffers(remove_duplicate=False))

    def leaf(spec: Any) -> Any:
        if spec.kind.name == "TOKEN":  # it orders operators that have side effects
            return None
        if spec.target is None:
            return INPUT
        # A parameter that is also kept in a list comes as a constant.
        return tensors.get(spec.target, program.constants.get(spec.target))

    signature = program.graph_signature
    others = sum(spec.kind.name != "USER_OUTPUT" for spec in signature.output_specs)
    return TracedProgram(program.graph_module, [*map(leaf, signature.input_specs)], others)


def _decomposed(program: Any, running: Running) -> Any:
    composites = filter(export_utils._is_cia_op, decompositions())  # eager PyTorch splits them too
    listing = cache(export_utils._materialize_cpp_cia_ops)
    with (
        autocast(running.autocast, running.cuda, composites),
        # It would list all its operators again for each namespace.
        patch.object(export_utils, "_materialize_cpp_cia_ops", listing),
    ):
        return program.run_decompositions(dict(decompositions()))


@contextmanager
def _one_step_for_all() -> Iterator[None]:
    """To find a recurrent layer's shapes, PyTorch would run every step on fake tensors."""
    with scoped_library("aten", "IMPL") as library:
        for name in RECURRENT.split():
            own = torch.library.get_kernel(f"aten::{name}", _KEY).call_boxed
            library.impl(name, partial(_shapes_from_one_step, own), _KEY, with_keyset=True)
        yield


def _shapes_from_one_step(own: Any, keys: Any, x: Any, *others: Any) -> Any:
    time = 1 if others[-1] else 0  # `batch_first`
    if not is_fake(x) or x.shape[time] < 2:  # a real one is another thread's
        return own(keys, x, *others)
    y, *state = own(keys, x.narrow(time, 0, 1), *others)
    steps = y.new_empty(x.shape[time], x.shape[1 - time], y.shape[-1])
    return steps.transpose(0, 1) if time else steps, *state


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

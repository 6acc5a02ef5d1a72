"""Traces a forward pass with torch.export, which keeps operators such as `linear` whole."""

from functools import cache
from typing import Any
from unittest.mock import patch

import torch

from nnprec.frontends.torch.kernels import INPUT
from nnprec.frontends.torch.model.autocast import autocast
from nnprec.frontends.torch.model.borrowing import Intercepting
from nnprec.frontends.torch.model.user_model import Running, current_line
from nnprec.frontends.torch.private import export_utils, get_proxy_mode
from nnprec.frontends.torch.tracing.reading import LINE, NARROWS_TO, TracedProgram
from nnprec.frontends.torch.tracing.simplifying import decompositions, simplified_in_place


def exported(stand_in: Any, examples: tuple[Any, ...], running: Running) -> TracedProgram:
    """With only operators that can be read, as far as PyTorch can split the others."""
    stand_in.forward = Intercepting(_noting_lines).around(stand_in.forward)
    with autocast(running.autocast, running.cuda):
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

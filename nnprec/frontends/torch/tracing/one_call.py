"""One call of a function on whole tensors, as a model with a single sample."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from nnprec.config.document import as_array, is_array
from nnprec.data.stored import Stored
from nnprec.engine.model import Model, StoredSamples
from nnprec.errors import UserError
from nnprec.frontends.shared.dtypes import DType, is_float
from nnprec.frontends.torch.kernels import Result, numpy_type
from nnprec.frontends.torch.lowering import TorchLowering
from nnprec.frontends.torch.model.user_model import TorchModel, named_outputs
from nnprec.frontends.torch.private import tree_flatten, tree_unflatten
from nnprec.frontends.torch.real_run.eager import EagerModel
from nnprec.frontends.torch.tracing.stand_in import trace
from nnprec.graph.flow import downstream
from nnprec.graph.nodes import Graph, Trait
from nnprec.numerics.arrays import Array, Shape
from nnprec.numerics.formats import FLOAT32, FLOAT64


def arrays_in(returned: object, place: str) -> dict[str, Array]:
    """By the names that the same results of a function have."""
    found = {name: as_array(x, place) for name, x in named_outputs(returned, is_array).items()}
    if not found:
        cause = f"expected a tensor, or several, not {type(returned).__name__}"
        raise UserError(cause, place=place)
    return found


def paired(ours: Sequence[str], theirs: Mapping[str, Any]) -> dict[str, Any]:
    """Their values by our names: the same ones if they have them all, and otherwise in order."""
    if theirs.keys() >= set(ours):
        return {name: theirs[name] for name in ours}
    return dict(zip(ours, theirs.values(), strict=False))


def name_of(function: Callable[..., Any]) -> str:
    name: str = getattr(function, "__name__", type(function).__name__)
    return "the function" if name in ("<lambda>", "partial") else name


class TracedCall:
    """The function as it runs in this mode, with each result then stored in the kernel's type."""

    def __init__(
        self,
        function: Callable[..., Any],
        inputs: Sequence[object],
        mode: str,
        stored: Mapping[str, DType],
        upstream: int = 0,
    ) -> None:
        """If it gives gradients, its last so many inputs are the `upstream` ones."""
        leaves, structure = tree_flatten(tuple(inputs))
        places = [i for i, x in enumerate(leaves) if is_array(x) and not isinstance(x, np.generic)]
        arrays = {f"input{n}": as_array(leaves[i], "inputs") for n, i in enumerate(places)}
        if not arrays:
            raise UserError("the function needs at least one tensor", place="inputs")
        self._samples = {
            name: Stored.holding(x[None], "inputs").read() for name, x in arrays.items()
        }
        self.input_types = {name: x.dtype for name, x in arrays.items()}
        self.name = name_of(function)
        self.shapes: dict[str, Shape] = {}  # of the results
        self.types: dict[str, str] = {}  # that the function itself gives them

        def whole(inner: Callable[..., Any], *tensors: Any) -> dict[str, Any]:
            given = dict(zip(places, tensors, strict=True))
            arguments = tree_unflatten([given.get(i, x) for i, x in enumerate(leaves)], structure)
            results = named_outputs(inner(*arguments))
            self.shapes |= {name: tuple(y.shape) for name, y in results.items()}
            self.types |= {name: numpy_type(y.dtype).name for name, y in results.items()}
            types = paired([*results], stored)
            return {name: _stored_as(y, types.get(name)) for name, y in results.items()}

        is_module = isinstance(function, torch.nn.Module)
        wrapper = _Calling(whole, function) if is_module else partial(whole, function)
        examples = {name: Result(x.shape, x.dtype) for name, x in arrays.items()}
        self._mode, self._upstream = mode, [*arrays][len(arrays) - upstream :]
        self._source = TorchModel(wrapper, self.name, self.name, differentiates=upstream > 0)
        self._trace = trace(self._source, examples, mode, False)

    def model(self) -> Model:
        kernels = self._trace.kernels
        if self._mode != FLOAT64.name:  # `.double()` is only there for the reference's sake
            kernels = [replace(x, format=FLOAT32) if x.format == FLOAT64 else x for x in kernels]
        lowered = TorchLowering(
            {self._mode: replace(self._trace, kernels=kernels)}, 1, {}, self.name
        )
        witness = EagerModel(self._source, self.input_types, [self._mode], [*self._trace.outputs])
        samples = StoredSamples(self._samples)
        graph = _with_backward_layers(lowered.graph, self._upstream)
        return Model(self.name, graph, samples, levels=lowered.levels, witness=witness)


def _with_backward_layers(graph: Graph, upstream: Sequence[str]) -> Graph:
    """Marks the upstream gradients, and the layers that they pass through."""
    starts = {graph.inputs[name] for name in upstream}
    nodes = (replace(x, traits=Trait.UPSTREAM) if x.index in starts else x for x in graph.nodes)
    reached = downstream(graph.nodes, starts)
    own = {graph.nodes[index].layer for index in reached} - {0}
    layers = (replace(x, backward=True) if i in own else x for i, x in enumerate(graph.layers))
    return replace(graph, nodes=tuple(nodes), layers=tuple(layers))


def _stored_as(y: Any, dtype: DType | None) -> Any:
    both_floats = dtype is not None and is_float(dtype) and y.is_floating_point()
    return y.to(getattr(torch, str(dtype))) if both_floats else y


class _Calling(torch.nn.Module):  # type: ignore[misc]
    """Holds a module as its child, so that the stand-in is made of that too."""

    def __init__(self, whole: Callable[..., Any], module: Any) -> None:
        super().__init__()
        self.whole, self.module = whole, module

    def forward(self, *tensors: Any) -> Any:
        return self.whole(self.module, *tensors)

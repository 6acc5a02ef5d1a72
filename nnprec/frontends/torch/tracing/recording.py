"""A quick tracer for the usual case: PyTorch's own graph, without what export adds around it.

All the model's code runs, in every block, so nothing rests on two blocks being equal. At the first
thing that needs more, such as a tensor's values, it gives up, and PyTorch's own tracer starts anew.
"""

import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NoReturn

import torch

from nnprec.frontends.torch.kernels import INPUT
from nnprec.frontends.torch.private import (
    ProxyMode,
    has_storage,
    is_fake,
    snapshot,
    would_decompose,
)
from nnprec.frontends.torch.tracing.reading import TracedProgram
from nnprec.frontends.torch.tracing.shapes import Shapes

DEVICE = torch.ops.prim.device.default  # how PyTorch asks a fake tensor, and no step of a model
_aten = torch.ops.aten
_PLAIN = torch.Tensor, torch.nn.Parameter


class Unusual(BaseException):
    """The quick tracer has given up. It passes the model's own `except` clauses."""


class Recording(ProxyMode):  # type: ignore[misc]
    """Takes the place of `make_fx`'s mode in the dispatcher, and so sees the same operators."""

    def __init__(self, fakes: Any, decompositions: Mapping[Any, Any], above: bool = False) -> None:
        """If it lies `above` autograd and autocast, operators such as `linear` come whole."""
        self._graph, self._fakes = torch.fx.Graph(), fakes
        tracer = SimpleNamespace(graph=self._graph)
        super().__init__(tracer, "real", above, decomposition_table=decompositions)
        self._latest: dict[int, tuple[Any, Any]] = {}  # by id: each tensor, and its node
        self._leaves: dict[Any, Any] = {}  # by placeholder
        self._shapes, self._given_up = Shapes(fakes, above), False

    def program(
        self, run: Callable[[], Sequence[Any]], inputs: Sequence[Any], stored: Sequence[Any]
    ) -> TracedProgram:
        """Its leaves are in the order that export or `make_fx` would give them."""
        leaves = [[(x, INPUT) for x in inputs], [(x, x) for x in stored]]
        first, second = reversed(leaves) if self.pre_dispatch else leaves
        nodes = [self._placeholder(*leaf) for leaf in (*first, *second)]
        start = self._graph.create_node("output", "output", ((),))
        self._after_constants = nodes[len(first)] if self.pre_dispatch else start
        with self:
            outputs = run()
        self._graph.output(self._argument(outputs))
        self._graph.erase_node(start)
        if self._given_up:  # the model has caught even that
            raise Unusual
        module = torch.nn.Module()
        module.graph = self._graph
        return TracedProgram(
            module, [self._leaves[x] for x in self._graph.nodes if x in self._leaves]
        )

    def give_up(self) -> NoReturn:
        self._given_up = True
        raise Unusual

    def __torch_dispatch__(self, target: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if target is DEVICE:
            return target(*args)
        try:
            parts = self.decomposed(target, args, kwargs)
            return self.record(target, args, kwargs) if parts is NotImplemented else parts
        except Exception:
            self.give_up()

    def decomposed(self, target: Any, args: Any, kwargs: Any) -> Any:
        """The result, from recording the operator's parts, or else NotImplemented."""
        found = NotImplemented
        if target in self.decomposition_table:
            with self:
                found = self.decomposition_table[target](*args, **kwargs)
        if found is NotImplemented and would_decompose(target, args):
            with self:
                found = target.decompose(*args, **kwargs)
        return found

    def record(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is _aten.lift_fresh.default:  # a write must not reach the constant
            target = _aten.lift_fresh_copy.default
        if torch.Tag.data_dependent_output in target.tags:
            self.give_up()
        named = {name: self._argument(x) for name, x in kwargs.items()}
        node = self._graph.create_node("call_function", target, self._argument(args), named, "call")
        result, value = self._shapes.run(target, args, kwargs)
        self._note(result, value, node)
        return result

    def _note(self, result: Any, value: Any, node: Any) -> None:
        node.meta["val"] = value
        if isinstance(result, torch.Tensor):
            # PyTorch would put another in the place of a new tensor that something else holds.
            self._latest[id(result)] = weakref.ref(result), node
        elif isinstance(result, list | tuple):
            for position, pair in enumerate(zip(result, value, strict=True)):
                self._note(*pair, self._graph.call_function(operator.getitem, (node, position)))

    def _argument(self, x: Any) -> Any:
        if isinstance(x, list | tuple):
            return tuple(map(self._argument, x))
        if not isinstance(x, torch.Tensor):
            return x
        if id(x) not in self._latest or self._latest[id(x)][0]() is not x:
            if type(x) not in _PLAIN or is_fake(x) or not has_storage(x):  # as inside a vmap
                self.give_up()
            with self._graph.inserting_before(self._after_constants):
                self._placeholder(x, x)
        return self._latest[id(x)][1]

    def _placeholder(self, x: Any, leaf: Any) -> Any:
        node = self._graph.placeholder("leaf")
        node.meta["val"] = (
            snapshot(x) if is_fake(x) else self._fakes.from_tensor(x, static_shapes=True)
        )
        self._latest[id(x)], self._leaves[node] = (weakref.ref(x), node), leaf
        return node


def annotate(tracing: Any, notes: Callable[[], Mapping[str, Any]]) -> None:
    """Gives the latest nodes of this mode, if any, the notes that this function returns."""
    found = None
    for node in reversed(tracing.tracer.graph.nodes) if tracing else ():
        if "custom" in node.meta:
            break
        node.meta["custom"] = found = found or notes()

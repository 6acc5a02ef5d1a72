"""Brings a traced graph down to operators that can be read, and that write to no tensor."""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import torch

from nnprec.frontends.torch.private import (
    OpOverload,
    StorageWeakRef,
    decomposition_table,
    has_storage,
    tree_leaves,
)
from nnprec.frontends.torch.tracing.reading import IN_PLACE, is_random, is_understood


def simplified_in_place(module: Any) -> bool:
    """Whether that could be done with no second trace, which would give writes other types."""
    twins = _unseen_writes(module)
    if not all(is_understood(twins.get(node, node.target)) for node in _calls(module)):
        return False
    for node, twin in twins.items():
        node.target, node.meta[IN_PLACE] = twin, True
    return True


@cache
def decompositions() -> Mapping[Any, Any]:
    """PyTorch's own, for all the operators that have no lowering here."""
    every = {
        **decomposition_table,
        **torch.export.default_decompositions().materialize(),
    }
    return {
        operator: function
        for operator, function in every.items()
        if isinstance(operator, OpOverload)
        and not is_understood(operator)
        and not is_random(operator)
        and not operator._schema.is_mutable  # those are made functional first
    }


def _calls(traced: Any) -> Iterator[Any]:
    for module in traced.modules():
        yield from (node for node in module.graph.nodes if node.op == "call_function")


def _unseen_writes(module: Any) -> dict[Any, Any]:
    """For each write that nothing else sees, as in `x += y`, the operator that makes a new tensor.

    PyTorch can make any program functional, but that takes a second, slower trace.
    """
    twins, nodes = {}, [*module.graph.nodes]
    places = {node: place for place, node in enumerate(nodes)}
    last_read: dict[StorageWeakRef, int] = {}  # through any of the views made so far
    for place, node in enumerate(nodes):
        storages = _storages(node)
        twin = functional_twin(node.target)
        if twin and all(last_read.get(storage) == place for storage in storages):
            twins[node] = twin
        read = max(map(places.__getitem__, node.users), default=place)
        for storage in storages:
            last_read[storage] = max(last_read.get(storage, 0), read)
    return twins


def _storages(node: Any) -> list[StorageWeakRef]:
    tensors = filter(torch.is_tensor, tree_leaves(node.meta.get("val")))
    return [StorageWeakRef(x.untyped_storage()) for x in tensors if has_storage(x)]


@cache
def functional_twin(target: Any) -> Any:
    if not isinstance(target, OpOverload) or torch.Tag.inplace_view in target.tags:
        return None
    if target.namespace != "aten" or not target._schema.is_mutable or target._opname[-1] != "_":
        return None
    twin = getattr(getattr(torch.ops.aten, target._opname[:-1], None), target._overloadname, None)
    return twin if twin and _signature(twin) == _signature(target) else None


def _signature(operator: Any) -> list[str]:
    """Only a keyword's name matters."""
    arguments = operator._schema.arguments
    return [f"{x.type} {x.name}" if x.kwarg_only else str(x.type) for x in arguments]

"""In-place operators whose writes nothing else sees, as in `x += y` or `relu_`.

PyTorch can make any program functional, but that takes a second, slower trace.
"""

from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

IN_PLACE = "nnprec_in_place"  # in the `meta` of a node that was changed


def unseen_writes(program: Any) -> dict[Any, Any]:
    """For each such node, the operator that returns a new tensor instead."""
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
    return [f"{each.type} {each.name * each.kwarg_only}" for each in operator._schema.arguments]

"""What the user calls each node: its layer's name, and the module that it came from."""

import re
from collections.abc import Iterable

from onnx import NodeProto

from nnprec.graph.nodes import INPUT_LAYER


def layer_names(nodes: Iterable[NodeProto]) -> list[str]:
    """Each node's name, or else its first output's. Repeats get _2, _3 and so on."""
    wanted = [node.name or next(filter(None, node.output), node.op_type) for node in nodes]
    taken, repeats, names = {INPUT_LAYER, *wanted}, {INPUT_LAYER: 1}, []
    for name in wanted:
        unique = name
        while name in repeats and unique in taken:
            repeats[name] += 1
            unique = f"{name}_{repeats[name]}"
        repeats.setdefault(name, 1)
        taken.add(unique)
        names.append(unique)
    return names


def module_path(node: NodeProto) -> str:
    for entry in node.metadata_props:
        if entry.key == "pkg.torch.onnx.name_scopes":  # "['', 'block', 'block.fc', 'linear']"
            scopes: list[str] = re.findall(r"'([^']*)'", entry.value)
            return scopes[-2] if len(scopes) > 1 else ""
    # The TorchScript exporter names the parent again in each child of a Sequential.
    parts: list[str] = []
    for part in filter(None, node.name.split("/")[:-1]):
        if parts and part.startswith(f"{parts[-1]}."):
            parts.pop()
        parts.append(part)
    return ".".join(parts)

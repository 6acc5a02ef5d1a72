"""The names that an ONNX file gives its tensors, which runtimes use for inner results."""

from pathlib import Path

from nnprec.frontends.onnx.names import layer_names
from nnprec.frontends.onnx.nodes import reads
from nnprec.frontends.onnx.reading import read_model
from nnprec.graph.nodes import Graph, Trait


def tensor_nodes(path: Path, graph: Graph) -> dict[str, int | None]:
    """Each tensor's node; None for one that is no floating-point result of a layer."""
    file = read_model(path).graph
    used = {name for node in file.node for name in reads(node)} | {y.name for y in file.output}
    results = {layer.name: layer.results for layer in graph.layers}
    found: dict[str, int | None] = {
        tensor.name: None for tensor in (*file.initializer, *file.input)
    }
    for name, node in zip(layer_names(file.node), file.node, strict=True):
        found |= dict.fromkeys(node.output)
        if node.op_type in ("If", "Loop", "Scan"):  # unrolled, each output has a layer of its own
            for i, y in enumerate(node.output):
                found[y] = next(iter(results.get(f"{name}/output_{i}", ())), None)
        tensors = [tensor for tensor in node.output if tensor and tensor in used]
        restored = node.op_type != "DequantizeLinear" and _is_restored(graph, results.get(name, []))
        if len(tensors) == len(results.get(name, ())) and not restored:
            found |= zip(tensors, results[name], strict=True) if tensors else ()
    return found


def _is_restored(graph: Graph, results: list[int]) -> bool:
    """Such a result is a value, where the runtime's tensor holds its code."""
    return any(Trait.RESTORED in graph.traits_of_result(index) for index in results)

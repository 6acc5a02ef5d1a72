"""Parses an ONNX file into an `OnnxNetwork`, which refers to no part of the parsed file.

It also says what the user calls each node and each tensor.
"""

import heapq
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from onnx import (
    AttributeProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    ValueInfoProto,
    defs,
    helper,
    inliner,
    numpy_helper,
)
from onnx.checker import ValidationError

from nnprec.errors import UserError
from nnprec.files import reading
from nnprec.frontends.onnx.network import Body, OnnxNetwork, OnnxStep
from nnprec.frontends.onnx.operators import OPERATORS
from nnprec.frontends.onnx.operators.movement import GUARDED
from nnprec.frontends.onnx.operators.registry import MICROSOFT, plain_domain, qualified
from nnprec.frontends.onnx.tensors import TensorReader, constant_tensor, element_type
from nnprec.frontends.shared.batching import InputType
from nnprec.graph.nodes import INPUT_LAYER, Graph, Trait

_MAX_NODES = 200_000
_MAX_FILE_BYTES = 2**31  # protobuf's own limit

_CONTROL_FLOW = {  # and the attributes that each must have
    "If": {"then_branch", "else_branch"},
    "Loop": {"body"},
    "Scan": {"body", "num_scan_inputs"},
}
_KINDS: dict[Any, int] = {
    int: AttributeProto.INT,
    float: AttributeProto.FLOAT,
    str: AttributeProto.STRING,
    Sequence[int]: AttributeProto.INTS,
    Sequence[str]: AttributeProto.STRINGS,
    Sequence[float]: AttributeProto.FLOATS,
}


def read_network(path: Path) -> OnnxNetwork:
    model = read_model(path)
    try:
        return _network(model, path)
    except (ValueError, TypeError, OSError) as error:
        raise UserError(str(error), place=str(path)) from error


def read_model(path: Path) -> ModelProto:
    """With its own functions inlined, and without its external data."""
    with reading(path) as file:
        if path.stat().st_size >= _MAX_FILE_BYTES:
            raise UserError("an ONNX file cannot be 2 GB or larger", place=str(path))
        content = file.read(path.stat().st_size)
    if not content:
        raise UserError("the file is empty", place=str(path))
    if content.startswith(b"version https://git-lfs"):
        cause = "this is a Git LFS pointer, and not the model itself"
        raise UserError(cause, place=str(path), hint="run git lfs pull")
    try:
        model = ModelProto.FromString(content)
    except DecodeError as error:
        raise UserError("this is not an ONNX model, or it is cut short", place=str(path)) from error
    if not (model.graph.output and model.opset_import):
        missing = "names no opset" if model.graph.output else "has no graph with outputs"
        raise UserError(f"the model {missing}", place=str(path), hint="is the file cut short?")
    try:
        if _inlined_size(model) > _MAX_NODES:
            raise ValueError(f"the model has more than {_MAX_NODES:,} nodes, which is the limit")
        return inliner.inline_local_functions(model) if model.functions else model
    except (ValueError, RuntimeError, ValidationError) as error:
        raise UserError(str(error), place=str(path)) from error


def _inlined_size(model: ModelProto) -> int:
    def calls(nodes: Sequence[NodeProto]) -> list[tuple[str, str, str]]:
        return [(node.domain, node.op_type, node.overload) for node in nested(nodes)]

    bodies = {(f.domain, f.name, f.overload): calls(f.node) for f in model.functions}
    sizes: dict[tuple[str, str, str], int] = {}
    try:
        for key in TopologicalSorter(bodies).static_order():
            sizes[key] = 1 + sum(sizes[call] for call in bodies.get(key, ()))
    except CycleError as error:
        raise ValueError("the model's functions call themselves") from error
    return sum(sizes.get(call, 1) for call in calls(model.graph.node))


def _network(model: ModelProto, path: Path) -> OnnxNetwork:
    graph, reader, opsets = model.graph, TensorReader(path), read_opsets(model)
    # A ZipMap only turns its input's rows into dictionaries.
    zipped = {n.output[0]: n.input[0] for n in graph.node if _is_zip_map(n)}
    texts = [o.name for o in graph.output if o.type.tensor_type.elem_type == TensorProto.STRING]
    outputs = {o.name: zipped.get(o.name, o.name) for o in graph.output if o.name not in texts}
    stored = {tensor.name for tensor in graph.initializer}
    inputs = {value.name: _input(value) for value in graph.input if value.name not in stored}
    body = _body(graph, [*outputs.values()], set(), opsets, reader)
    notes = [f"The output '{name}' is text, and is left out." for name in texts]
    return OnnxNetwork(reader.files, opsets, inputs, body.constants, body.steps, outputs, notes)


def _body(
    graph: GraphProto,
    outputs: Sequence[str],
    outer: set[str],
    opsets: Mapping[str, int],
    reader: TensorReader,
) -> Body:
    """`outer` names the values that it may take from the graphs around it."""
    _check_names(graph)
    nodes = _in_running_order(graph.node)
    (live, needed), names = live_nodes(nodes, outputs), layer_names(nodes)
    stored = {tensor.name: tensor for tensor in graph.initializer}
    inputs = [value.name for value in graph.input if value.name not in stored]
    constants = reader.tensors([tensor for name, tensor in stored.items() if name in needed])
    defined, steps = {"", *inputs, *constants}, []
    for position in live:
        name, node = names[position], guarded_squeeze(nodes[position]) or nodes[position]
        for unknown in set(reads(node)) - defined - outer:
            raise ValueError(f"node '{name}' reads '{unknown}', which nothing before it provides")
        for repeated in defined.intersection(filter(None, node.output)):
            raise ValueError(f"node '{name}' defines '{repeated}' a second time")
        defined.update(node.output)
        operator = qualified(node.domain, node.op_type)
        if operator == "Constant" and len(node.output) == 1:
            if (tensor := constant_tensor(node)) is None:
                raise ValueError(
                    f"the constant '{node.output[0]}' is not a dense tensor of numbers"
                )
            constants[node.output[0]] = reader.tensor(tensor)
        elif operator == "Identity" and len(node.output) == 1 and _only_input(node) in constants:
            constants[node.output[0]] = constants[node.input[0]]
        else:
            steps.append(_step(name, node, needed, opsets, reader))
    for unknown in set(outputs) - (defined - {""}) - outer:
        raise ValueError(f"no node provides the output '{unknown}'")
    return Body(inputs, constants, steps, outputs)


def guarded_squeeze(node: NodeProto) -> NodeProto | None:
    """A Squeeze with a condition, if this node is the one `If` that is no control flow.

    PyTorch's TorchScript exporter writes `x.squeeze(axis)` as "if that axis has length 1, Squeeze,
    and otherwise Identity" wherever it does not know the length.
    """
    branches = {attribute.name: attribute.g.node for attribute in node.attribute}
    then, otherwise = branches.get("then_branch", ()), branches.get("else_branch", ())
    match node.op_type, [inner.op_type for inner in (*then, *otherwise)], len(otherwise):
        case "If", ["Squeeze", "Identity"], 1:
            axes = [axis for attribute in then[0].attribute for axis in attribute.ints]
        case "If", ["Constant", "Squeeze", "Identity"], 1 if then[0].output == then[1].input[1:]:
            axes = [int(n) for a in then[0].attribute for n in numpy_helper.to_array(a.t).flat]
        case _:
            return None
    sources = otherwise[0].input
    if not axes or then[-1].input[:1] != list(sources):
        return None
    inputs = [*sources, *node.input]
    return helper.make_node("Squeeze", inputs, node.output, node.name, domain=GUARDED, axes=axes)


def _check_names(graph: GraphProto) -> None:
    """Protobuf hands over invalid UTF-8 as bytes."""
    names = [value.name for value in (*graph.input, *graph.output)]
    for node in graph.node:
        names += [node.name, node.domain, node.op_type, *node.input, *node.output]
    if not all(isinstance(name, str) for name in names):
        raise ValueError("a name in the model is not valid text")


def _only_input(node: NodeProto) -> str | None:
    return node.input[0] if len(node.input) == 1 else None


def _is_zip_map(node: NodeProto) -> bool:
    return node.op_type == "ZipMap" and len(node.input) == len(node.output) == 1


def read_opsets(model: ModelProto) -> dict[str, int]:
    opsets = {plain_domain(o.domain): o.version for o in model.opset_import}
    newest = defs.onnx_opset_version()
    version = opsets.setdefault("", newest)
    if version > newest:
        raise ValueError(f"opset {version} is newer than the installed onnx package's {newest}")
    return opsets


def _input(value: ValueInfoProto) -> InputType:
    if not value.type.HasField("tensor_type"):
        raise ValueError(f"the input '{value.name}' is not a tensor")
    tensor = value.type.tensor_type
    try:
        dtype = element_type(tensor.elem_type)
    except ValueError as error:
        raise ValueError(f"the input '{value.name}': {error}") from error
    shape = tuple(axis.dim_value if axis.dim_value > 0 else None for axis in tensor.shape.dim)
    return InputType(dtype, shape if tensor.HasField("shape") else None)


def _step(
    name: str, node: NodeProto, needed: set[str], opsets: Mapping[str, int], reader: TensorReader
) -> OnnxStep:
    operator = qualified(node.domain, node.op_type)
    outputs = [output if output in needed else "" for output in node.output]
    module = module_path(node)
    if operator not in OPERATORS and operator not in _CONTROL_FLOW:
        return OnnxStep(
            name, module, operator, list(node.input), outputs, {}, node.SerializeToString()
        )
    if not node.input:
        raise ValueError(f"node '{name}' ({operator}): its inputs are missing")
    domain = OPERATORS[operator].namespace if operator in OPERATORS else ""
    kinds = _attribute_kinds(node.op_type, domain, opsets.get(domain, 1))
    for attribute in node.attribute:
        if attribute.type != kinds.get(attribute.name):
            fault = "has the wrong type" if attribute.name in kinds else _unknown(node)
            raise ValueError(
                f"node '{name}' ({operator}): the attribute '{attribute.name}' {fault}"
            )
    attributes = {each.name: reader.attribute(each) for each in node.attribute}
    for missing in _CONTROL_FLOW.get(operator, set()) - attributes.keys():
        raise ValueError(f"node '{name}' ({operator}): the attribute '{missing}' is missing")
    captured = reads(node)[len(node.input) :]
    for key, graph in attributes.items():
        if isinstance(graph, GraphProto):
            results = [value.name for value in graph.output]
            attributes[key] = _body(graph, results, set(captured), opsets, reader)
    return OnnxStep(name, module, operator, reads(node), outputs, attributes, captured=captured)


def _unknown(node: NodeProto) -> str:
    return "is not supported" if node.domain == MICROSOFT else "is unknown in this opset"


@cache
def _attribute_kinds(operator: str, domain: str, opset: int) -> dict[str, int]:
    # ONNX Runtime's optimiser writes some operators into opsets that predate them.
    for version in (min(max(opset, 1), 999), 999):
        if defs.has(operator, version, domain):
            attributes: Any = defs.get_schema(operator, version, domain).attributes
            return {name: int(attribute.type) for name, attribute in attributes.items()}
    # The onnx package has no schema for ONNX Runtime's own operators, so our signature serves.
    return {
        name: kind
        for name, parameter in OPERATORS[qualified(domain, operator)].parameters.items()
        for annotation, kind in _KINDS.items()
        if parameter.kind == parameter.KEYWORD_ONLY
        and parameter.annotation in (annotation, annotation | None)
    }


# Walks over a file's nodes, those in subgraphs included


def nested(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from nested(attribute.g.node)


def reads(node: NodeProto) -> list[str]:
    """Its inputs, and then what its subgraphs take from outside."""
    captured: list[str] = []
    for graph in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        own = {"", *(value.name for value in (*graph.input, *graph.initializer))}
        for inner in graph.node:
            captured += [name for name in reads(inner) if name not in own]
            own.update(inner.output)
        captured += [value.name for value in graph.output if value.name not in own]
    return [*node.input, *dict.fromkeys(captured)]


def rename(node: NodeProto, names: Mapping[str, str]) -> None:
    for inner in nested([node]):
        for ports in (inner.input, inner.output):
            ports[:] = [names.get(name, name) for name in ports]


def _in_running_order(nodes: Sequence[NodeProto]) -> list[NodeProto]:
    """As they are, if that will do. ONNX Runtime's float16 converter adds its casts at the end."""
    makers = {name: position for position, node in enumerate(nodes) for name in node.output if name}
    needs = [{makers[name] for name in reads(node) if name in makers} for node in nodes]
    if all(max(before, default=-1) < position for position, before in enumerate(needs)):
        return list(nodes)
    users = defaultdict(list)
    for position, before in enumerate(needs):
        for other in before:
            users[other].append(position)
    ready, order = [position for position, before in enumerate(needs) if not before], []
    while ready:
        order.append(done := heapq.heappop(ready))
        for user in users[done]:
            needs[user].remove(done)
            if not needs[user]:
                heapq.heappush(ready, user)
    # Nodes in a cycle come last, where the reader names the value that they lack.
    return [nodes[i] for i in (*order, *(i for i, before in enumerate(needs) if before))]


def live_nodes(nodes: Sequence[NodeProto], outputs: Iterable[str]) -> tuple[list[int], set[str]]:
    """The positions of the nodes that reach the outputs, and the values that are needed."""
    needed, live = set(outputs), []
    for position in reversed(range(len(nodes))):
        if needed.intersection(nodes[position].output):
            needed.update(filter(None, reads(nodes[position])))
            live.append(position)
    return live[::-1], needed


# Names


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
        if node.op_type in _CONTROL_FLOW:  # unrolled, each output has a layer of its own
            for i, y in enumerate(node.output):
                found[y] = next(iter(results.get(f"{name}/output_{i}", ())), None)
        tensors = [tensor for tensor in node.output if tensor and tensor in used]
        restored = node.op_type != "DequantizeLinear" and _is_restored(graph, results.get(name, []))
        if tensors and len(tensors) == len(results.get(name, ())) and not restored:
            found |= zip(tensors, results[name], strict=True)
    return found


def _is_restored(graph: Graph, results: list[int]) -> bool:
    """Such a result is a value, where the runtime's tensor holds its code."""
    return any(Trait.RESTORED in graph.traits_of_result(index) for index in results)

"""The YAML's layers as a flat list: repeats and activations written out, and names resolved."""

from collections import ChainMap, Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count

from nnprec.config.file import Config
from nnprec.config.layers import AnyLayer, LayerConfig, Repeat
from nnprec.errors import nearest
from nnprec.graph.nodes import INPUT_LAYER
from nnprec.limits import MAX_LAYERS


@dataclass(frozen=True)
class LayerStep:
    name: str
    layer: AnyLayer
    inputs: tuple[str, ...]
    module: str


def flatten(config: Config) -> tuple[list[LayerStep], list[str]]:
    """The steps, and the names of those that are outputs."""
    if not config.layers:
        raise config.mistake("layers", "there is no network", "give `layers`, `onnx` or `module`")
    if (total := _count(config.layers)) > MAX_LAYERS:
        raise config.mistake("layers", f"{total:,} layers are past the limit of {MAX_LAYERS:,}")
    flat = _Flattener()
    last = flat.block(config.layers, INPUT_LAYER, ())
    outputs = [_find(name, flat.names, config, "outputs") for name in config.outputs or [last]]
    if INPUT_LAYER in outputs:
        raise config.mistake("outputs", "the input cannot be an output")
    used = {*outputs, *(name for step in flat.steps for name in step.inputs)}
    for step in flat.steps:
        if step.name not in used:
            hint = "name it in a later layer's `inputs`, or in the file's `outputs`"
            raise step.layer.mistake(None, f"nothing uses the result of '{step.name}'", hint)
    return flat.steps, outputs


def _count(layers: Sequence[LayerConfig]) -> int:
    return sum(
        (layer.times * _count(layer.layers) if isinstance(layer, Repeat) else 1)
        + (1 if layer.activation else 0)
        for layer in layers
    )


def named(layers: Sequence[AnyLayer]) -> Iterator[tuple[str, AnyLayer]]:
    taken = {layer.name for layer in layers}
    seen: Counter[str] = Counter()
    for layer in layers:
        seen[layer.type] += 1
        joint = "_" if layer.type[-1].isdigit() else ""
        numbered = (f"{layer.type}{joint}{number}" for number in count(seen[layer.type]))
        name = layer.name or next(name for name in numbered if name not in taken)
        taken.add(name)
        yield name, layer


def _find(name: str, names: Mapping[str, str], section: LayerConfig | Config, key: str) -> str:
    if name not in names:
        raise section.mistake(key, f"no earlier layer is named '{name}'", nearest(name, names))
    return names[name]


class _Flattener:
    def __init__(self) -> None:
        self.steps: list[LayerStep] = []
        # From each name that `inputs` may use to a step. Every open block adds a scope.
        self.names: ChainMap[str, str] = ChainMap({INPUT_LAYER: INPUT_LAYER})

    def block(self, layers: Sequence[AnyLayer], previous: str, path: tuple[str, ...]) -> str:
        for name, layer in named(layers):
            inputs = self._inputs(layer, previous)
            if isinstance(layer, Repeat):
                previous = self._repeat(layer, inputs[0], path, name)
            else:
                previous = self._add(layer, inputs, path, name)
            if activation := layer.activation:
                previous = self._add(activation, (previous,), path, f"{name}.{activation.type}")
        return previous

    def _inputs(self, layer: LayerConfig, previous: str) -> tuple[str, ...]:
        inputs: tuple[str, ...] = (previous,)
        if layer.inputs is not None:
            inputs = tuple(_find(name, self.names, layer, "inputs") for name in layer.inputs)
        fewest, most = layer.arity
        if not fewest <= len(inputs) <= (most or len(inputs)):
            wanted = f"at least {fewest}" if len(inputs) < fewest else f"at most {most}"
            cause = f"'{layer.type}' takes {wanted} in `inputs`, not {len(inputs)}"
            raise layer.mistake("inputs", cause)
        return inputs

    def _repeat(self, layer: Repeat, previous: str, path: tuple[str, ...], name: str) -> str:
        for copy in range(layer.times):
            self.names = self.names.new_child({INPUT_LAYER: previous})
            previous = self.block(layer.layers, previous, (*path, f"{name}.{copy}"))
            self.names = self.names.parents
            self._define(layer, path, f"{name}.{copy}", previous)
        self._define(layer, path, name, previous)
        return previous

    def _add(
        self, layer: AnyLayer, inputs: tuple[str, ...], path: tuple[str, ...], name: str
    ) -> str:
        step = LayerStep(".".join((*path, name)), layer, inputs, ".".join(path))
        self._define(layer, path, name, step.name)
        self.steps.append(step)
        return step.name

    def _define(self, layer: LayerConfig, path: tuple[str, ...], name: str, step: str) -> None:
        for depth, scope in enumerate(reversed(self.names.maps)):
            relative = ".".join((*path[depth:], name))
            if relative in scope:
                raise layer.mistake("name", f"the name '{relative}' is already taken")
            scope[relative] = step

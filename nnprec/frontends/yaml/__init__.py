"""A network that a YAML file describes layer by layer."""

from collections.abc import Sequence
from dataclasses import dataclass

from nnprec.config.file import Config
from nnprec.config.layers import Embedding, Standardize
from nnprec.data.inputs import InputSpec, load_samples
from nnprec.data.weights import Weights, by_module
from nnprec.engine.model import Model
from nnprec.errors import UserError
from nnprec.frontends.yaml.lowering import Parameters, check_size, lower
from nnprec.frontends.yaml.steps import LayerStep, flatten
from nnprec.graph.builder import Builder
from nnprec.graph.nodes import INPUT_LAYER, Graph
from nnprec.graph.noise import Noise
from nnprec.graph.tensor import Tensor
from nnprec.limits import MAX_AXES
from nnprec.numerics.arrays import Shape
from nnprec.results import Note

# These pass about half of a signal's power, which He's initialisation makes up for.
_RECTIFIERS = frozenset({"relu", "leaky_relu", "elu", "gelu", "gelu_tanh", "silu"})


@dataclass(frozen=True)
class YamlNetwork:
    graph: Graph
    assumptions: list[Note]


def load_network(config: Config, name: str) -> Model:
    steps, _ = flatten(config)
    loaded = load_samples([_input_spec(steps)], config.input, config.seed)
    shape, noise = loaded.shapes[INPUT_LAYER], loaded.noise.get(INPUT_LAYER)
    network = build_network(config, shape, features=loaded.features, noise=noise)
    assumptions = (*network.assumptions, *loaded.assumptions)
    return Model(
        name,
        network.graph,
        loaded.samples,
        config.seed,
        assumptions,
        loaded.fingerprint,
        loaded.calibration,
        features=loaded.features,
        box=loaded.box,
    )


def build_network(
    config: Config,
    shape: Shape,
    rows: int = 1,
    features: tuple[str, ...] = (),
    noise: Noise | None = None,
) -> YamlNetwork:
    """For `rows` samples of this shape at once. The weights do not depend on `rows`."""
    steps, outputs = flatten(config)
    if config.weights is None:
        _check_statistics(steps)
    integer = _input_spec(steps).integer
    rectified = {step.inputs[0] for step in steps if step.layer.type in _RECTIFIERS}

    def graph(weights: Weights) -> Graph:
        builder = Builder(rows)
        x = builder.input(INPUT_LAYER, (rows, *shape), integer=integer, noise=noise)
        results = {INPUT_LAYER: x}
        for step in steps:
            init = "he" if step.name in rectified else "lecun"
            names = features if step.inputs == (INPUT_LAYER,) else ()
            parameters = Parameters(builder, weights, step.name, init, names)
            with builder.layer(step.name, step.layer.type, module=step.module):
                results[step.name] = _build(step, [results[x] for x in step.inputs], parameters)
        return builder.finish({name: results[name] for name in outputs})

    weights = Weights(config.weights, config.seed)
    if weights.stored and not weights.has_any_of(step.name for step in steps):
        blank = Weights(None, config.seed)  # a dry run finds each layer's tensors
        graph(blank)
        layers = by_module(blank.drawn)
        weights.match(layers, named=any(s.layer.name and s.name in layers for s in steps))
    return YamlNetwork(graph(weights), weights.assumptions())


def _check_statistics(steps: Sequence[LayerStep]) -> None:
    """They are never drawn: statistics that do not fit the data would standardise nothing."""
    for step in steps:
        layer = step.layer
        if isinstance(layer, Standardize) and None in (layer.mean, layer.std):
            hint = "give those of the training data, or a weights file that has them"
            raise layer.mistake(None, f"layer '{step.name}' needs `mean` and `std`", hint)


def _input_spec(steps: Sequence[LayerStep]) -> InputSpec:
    limits = []
    for step in steps:
        if isinstance(step.layer, Embedding):
            if step.inputs != (INPUT_LAYER,):
                hint = "put it first, or give it `inputs: input`"
                raise step.layer.mistake(None, "an embedding takes the input's indices", hint)
            limits.append(step.layer.vocabulary)
    return InputSpec(INPUT_LAYER, None, integer=bool(limits), limit=min(limits, default=None))


def _build(step: LayerStep, inputs: Sequence[Tensor], parameters: Parameters) -> Tensor:
    builder = parameters.builder
    if not isinstance(step.layer, Embedding):
        inputs = [x.to_float() for x in inputs]
    try:
        y = lower(step.layer, inputs, parameters)
        check_size(y.node.size // builder.rows)
        if y.ndim > MAX_AXES + 1:
            raise ValueError(f"a sample may have at most {MAX_AXES} axes")
    except ValueError as error:
        raise step.layer.mistake(None, f"layer '{step.name}': {error}") from None
    except UserError as error:
        error.place = error.place or step.layer.place()
        raise
    return builder.result(y)

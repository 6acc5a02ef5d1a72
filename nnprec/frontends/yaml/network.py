"""A YAML network as a graph, and as a model with its samples."""

from collections.abc import Sequence
from dataclasses import dataclass

from nnprec.config import Config
from nnprec.config.layers import Embedding
from nnprec.data.inputs import InputSpec, load_samples
from nnprec.data.state_dict import by_module
from nnprec.data.weights import Weights
from nnprec.engine.model import Model
from nnprec.errors import UserError
from nnprec.frontends.yaml.lowering import Parameters, check_size, lower
from nnprec.frontends.yaml.steps import LayerStep, flatten
from nnprec.graph.builder import Builder
from nnprec.graph.nodes import INPUT_LAYER, Graph
from nnprec.graph.tensor import Tensor
from nnprec.limits import MAX_AXES
from nnprec.numerics.arrays import Shape

# These pass about half of a signal's power, which He's initialisation makes up for.
_RECTIFIERS = frozenset({"relu", "leaky_relu", "elu", "gelu", "gelu_tanh", "silu"})


@dataclass(frozen=True)
class YamlNetwork:
    graph: Graph
    assumptions: list[str]


def load_network(config: Config, name: str) -> Model:
    steps, _ = flatten(config)
    loaded = load_samples([_input_spec(steps)], config.input, config.seed)
    network = build_network(config, loaded.shapes[INPUT_LAYER])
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
    )


def build_network(config: Config, shape: Shape, rows: int = 1) -> YamlNetwork:
    """For `rows` samples of this shape at once. The weights do not depend on `rows`."""
    steps, outputs = flatten(config)
    weights = Weights(config.weights, config.seed)
    if weights.stored and not weights.has_any_of(step.name for step in steps):
        blank = Weights(None, config.seed)  # a dry run finds each layer's tensors
        _graph(config, steps, outputs, blank, shape, rows)
        layers = by_module(blank.drawn)
        weights.match(layers, named=any(s.layer.name and s.name in layers for s in steps))
    return YamlNetwork(_graph(config, steps, outputs, weights, shape, rows), weights.assumptions())


def _graph(
    config: Config,
    steps: Sequence[LayerStep],
    outputs: Sequence[str],
    weights: Weights,
    shape: Shape,
    rows: int,
) -> Graph:
    builder = Builder(rows)
    integer, noise = _input_spec(steps).integer, config.input.measurement_noise
    results = {
        INPUT_LAYER: builder.input(INPUT_LAYER, (rows, *shape), integer=integer, noise=noise)
    }
    rectified = {step.inputs[0] for step in steps if step.layer.type in _RECTIFIERS}
    for step in steps:
        parameters = Parameters(
            builder, weights, step.name, "he" if step.name in rectified else "lecun"
        )
        with builder.layer(step.name, step.layer.type, module=step.module):
            results[step.name] = _build(step, [results[name] for name in step.inputs], parameters)
    return builder.finish({name: results[name] for name in outputs})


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

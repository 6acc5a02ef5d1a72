"""Small random networks in random formats, and the ways in which a bound on one can be wrong."""

import tempfile
from pathlib import Path

import numpy as np

from nnprec.engine.effort import Allowance
from nnprec.engine.evaluate import evaluate
from nnprec.engine.model import Model, StoredSamples
from nnprec.frontends.job import load_job
from nnprec.graph.builder import Builder
from nnprec.graph.tensor import concat
from nnprec.numerics.arrays import deviation
from nnprec.precision.rules import Round, Shifted
from nnprec.prove.boxes import Prover
from nnprec.prove.enclosure import Encloser, lacks_a_rule
from nnprec.prove.intervals import Interval
from nnprec.prove.search import WorstInputSearch, split_inputs
from nnprec.questions.analyze.worst_case import flat_box
from nnprec.reference.arithmetic import DOUBLE_DOUBLE
from tests.engine.running import simulation_of
from tests.frontends.onnx.building import save
from tests.graph.cases import CASES
from tests.prove.imported import MODELS, onnx_model

CURVES = ["tanh", "sigmoid", "leaky_relu", "elu", "gelu", "gelu_tanh", "silu", "softplus"]
MODES = ["nearest_even", "nearest_up", "nearest_away", "toward_zero", "up", "down", "stochastic"]
BOXES, POINTS, EXHAUSTIVE = 24, 96, 20_000


def pick(random, *choices):
    return choices[random.integers(len(choices))]


def activation(random):
    kind = pick(random, "relu", "relu", *CURVES[:3], pick(random, *CURVES))
    if kind in ("tanh", "sigmoid") and random.random() < 0.3:
        table = {"entries": pick(random, 16, 256), **pick(random, {}, {}, {"range": [-1.5, 4.5]})}
        return {"type": kind, "variant": "table", **table}
    return kind


def dense(random, units=None):
    init = {"type": "normal", "std": pick(random, 0.3, 0.7, 1.5)}
    return {"type": "dense", "units": units or int(random.integers(1, 6)), "init": init}


def perceptron(random):
    hidden = [x for _ in range(random.integers(3)) for x in (dense(random), activation(random))]
    return [int(random.integers(1, 4))], [*hidden, dense(random)]


def scaled(random):
    shape, layers = perceptron(random)
    mean, std = random.normal(size=shape).tolist(), random.uniform(0.3, 3, shape).tolist()
    return shape, [{"type": "standardize", "mean": mean, "std": std}, *layers]


def classifier(random):
    shape, layers = perceptron(random)
    return shape, [*layers[:-1], dense(random, 3), pick(random, "softmax", "softmax", "sigmoid")]


def branching(random):
    join = {"type": pick(random, "add", "add", "mul", "concat"), "inputs": ["a", "b"]}
    a, b = ({**dense(random, 3), "name": name} for name in "ab")
    return [2], [a, activation(random), b, join, activation(random), dense(random)]


def convolutional(random):
    conv = {"type": "conv1d", "channels": 2, "kernel": 2, "padding": pick(random, 0, 1)}
    pool = {
        "type": pick(random, "max_pool", "avg_pool"),
        "kernel": 2,
        "padding": pick(random, 0, 1),
    }
    end = pick(random, "flatten", "global_avg_pool", "global_max_pool")
    return [1, 4], [conv, activation(random), pool, end, dense(random)]


def normalised(random):
    norm = pick(random, "layer_norm", "rms_norm", "batch_norm", "log_softmax", "l2_normalize")
    return [2], [dense(random, 3), norm, dense(random)]


def single(random):
    """One rule makes nearly all the error, so a bound that is slightly too small shows."""
    return [1], [pick(random, "identity", activation(random), dense(random, 1))]


def attending(random):
    return [2, 2], [{"type": "attention", "causal": False}, "flatten", dense(random)]


KINDS = [perceptron, scaled, classifier, branching, convolutional, normalised, single, attending]
# What YAML cannot say: every primitive, and curves that jump.
FUNCTIONS = [
    *(case for name, case in CASES.items() if name != "take by data"),
    (lambda x: (concat([x, x, x, -x, -x, -x], 0) * 2.0).sum(), (2,)),
    (lambda x: (x > 0.3).select(x, 0.0), (2,)),
    (lambda x: (x * 3.0).apply("floor") * 0.25 + x, (2,)),
    (lambda x: x.take(x.builder.scalar(1 - 1e-9).to_integer()), (2,)),
    (lambda x, y: (x < y).select(x + 1.0, y), (2,), (2,)),
    (lambda x, y: (x + y).apply("rint").to_float() * x, (2,), (2,)),
    (lambda x, y: abs(x + y).apply("sqrt") + (x + y).apply("sin") * y, (2,), (2,)),
]


def precision(random):
    keys = {"rounding": pick(random, "nearest_even", "down", *MODES)}
    if random.random() < 0.6:
        whole, fraction = random.integers(2, 8), pick(random, 2, 4, 6, 10, 24)
        keys |= {"dtype": f"q{whole}.{fraction}", "overflow": pick(random, "saturate", "wrap")}
        accumulators = ["storage", f"q{whole + 4}.{fraction + 2}"]
    else:
        keys["dtype"] = pick(random, "float16", "bfloat16", "float32", "e4m3", "e3m6", "float64")
        keys["subnormals"] = pick(random, "keep", "keep", "flush")
        accumulators = ["storage"]
    if random.random() < 0.4:
        keys["accumulate"], keys["fma"] = pick(random, *accumulators), bool(random.integers(2))
        keys["order"] = pick(random, "sequential", "pairwise", "blocked:2")
    if random.random() < 0.2:
        keys["compute"] = "storage"
    return keys


def unusual_precision(random):
    """With the keys that `precision` leaves alone."""
    whole, mode = random.integers(2, 8), pick(random, "TRN", "RND", "RND_ZERO", "RND_MIN_INF")
    hls = f"ap_fixed<{pick(random, 10, 16, 52)},{whole},AP_{mode},AP_{pick(random, 'WRAP', 'SAT')}>"
    keys = pick(random, precision(random), precision(random), {"dtype": hls}, {"dtype": hls})
    floating = not keys["dtype"].startswith(("q", "ap"))
    narrow = ["float16", "float8_e4m3fn", "float6_e2m3fn"] if floating else ["q2.6", "uq3.9"]
    others = [
        {"operands": pick(random, *narrow)},
        {"weights": pick(random, "int8", *narrow)},
        {"compute": "storage"},
        {"bias_first": True},
        {"overflow": "saturate", "clamp_constants": True},
        {},
    ]
    return keys | pick(random, *others) if random.random() < 0.95 else {"dtype": "exact"}


def firmware_keys(random, shape, layers):
    """Interpolated tables, a format for constants, and each input's own scale."""
    found, first = {}, layers[0]["type"] if isinstance(layers[0], dict) else None
    if random.random() < 0.5:
        found["table_step"] = pick(random, "1", "1/4", "1/32")
    if random.random() < 0.3:
        found["constants"] = pick(random, "q4.4", "q4.12")
    if first == "dense" and random.random() < 0.4:
        found["shifts"] = ", ".join(map(str, random.integers(-3, 3, shape[0])))
        if random.random() < 0.2:
            found["operands"] = "q4.6"
    if first == "standardize" and random.random() < 0.5:
        found["layers"] = {"input": {"dtype": "exact"}, "standardize1": {"constants": "exact"}}
    return found


def draw(seed):
    """A model's mapping, with its input's range."""
    random = np.random.default_rng(seed)
    shape, layers = KINDS[seed % len(KINDS)](random)
    middle, radius = random.normal(size=shape[0]), 10 ** random.uniform(-1.5, 0.7, shape[0])
    ends = np.transpose([middle - radius, middle + radius]).tolist()
    input = {"shape": shape, "range": ends, "samples": 16}
    if random.random() < 0.3:
        narrower = (np.array(ends) * pick(random, 1, 0.9)).tolist()
        converter = {"bits": pick(random, 3, 8), "includes_high": pick(random, True, False)}
        kinds = {**converter, "range": narrower}, {"significant_digits": 2}
        input["quantize"] = pick(random, *kinds, {"step": 0.1})
    keys = pick(random, precision, precision, unusual_precision)(random)
    if keys["dtype"].startswith("q"):
        keys |= firmware_keys(random, shape, layers)
    return {"seed": seed, "input": input, "layers": layers, "precision": keys}


def network(seed):
    """A simulation, and its box of inputs."""
    config = draw(seed)
    model = load_job(config).model
    rules = config["precision"].pop("layers", None)
    return simulation_of(model, config["precision"], rules, seed), flat_box(model)


def function(seed):
    """Likewise, of a few steps that read rounded inputs."""
    random, builder = np.random.default_rng(seed), Builder()
    steps, *shapes = FUNCTIONS[seed % len(FUNCTIONS)]
    inputs = [builder.input(f"x{i}", shape) for i, shape in enumerate(shapes)]
    with builder.layer("f", "f"):
        graph = builder.finish({"y": builder.result(steps(*inputs).to_float())})
    samples = StoredSamples({f"x{i}": np.ones((1, *shape)) for i, shape in enumerate(shapes)})
    middle = random.normal(size=sum(x.node.size for x in inputs))
    simulation = simulation_of(Model("", graph, samples), precision(random), seed=seed)
    return simulation, Interval.within(10 ** random.uniform(-1, 0.3)) + middle


def imported(seed):
    """Likewise, of an ONNX model. One of its layers may have a precision of its own."""
    random = np.random.default_rng(seed)
    name = [*MODELS][seed % len(MODELS)]
    middle, radius = random.normal(), 10 ** random.uniform(-1, 0.5)
    with tempfile.TemporaryDirectory() as folder:
        input = {"range": [middle - radius, middle + radius], "samples": 2}
        path = save(Path(folder), onnx_model(name, random))
        model = load_job({"onnx": path, "input": input}).model
        other = {pick(random, *model.graph.layers).name: precision(random)}
        keys, layers = unusual_precision(random), pick(random, {}, {}, other)
        return simulation_of(model, keys, layers, seed), flat_box(model)


def readings(simulation, points):
    """Every node's exact and simulated values."""
    feed = split_inputs(simulation.table.graph, points)
    lifted = {i: DOUBLE_DOUBLE.lift(x) for i, x in feed.items()}
    return evaluate(simulation.table.graph.nodes, DOUBLE_DOUBLE.step, lifted), simulation.run(
        feed, 0
    )


def points_in(boxes, random, count):
    """As (boxes x count, inputs): corners, faces and the inside."""
    low, high = boxes.low[:, None], boxes.high[:, None]
    parts = random.uniform(-0.2, 1.2, (len(low), count, low.shape[2]))
    return np.clip(low + parts * (high - low), low, high).reshape(-1, low.shape[2])


def escapes_in_boxes(simulation, whole, random):
    """Where a point leaves what was proved of any node, in boxes of every size.

    Small boxes have tight bounds, so a term that is too small cannot hide in another's slack.
    """
    graph = simulation.table.graph
    middles = whole.low + random.random((BOXES, len(whole.low))) * whole.width
    boxes = Interval.within(whole.width * np.exp2(-np.linspace(0, 14, BOXES))[:, None]) + middles
    boxes &= whole
    lows, highs = (split_inputs(graph, ends) for ends in (boxes.low, boxes.high))
    encloser = Encloser(simulation)
    found = encloser.enclose({i: Interval(lows[i], highs[i]) for i in lows})
    exact, simulated = readings(simulation, points_in(boxes, random, POINTS))

    def is_inside(values, bounds):
        values = values.reshape(BOXES, POINTS, *values.shape[1:])
        inside = (bounds.low[:, None] <= values) & (values <= bounds.high[:, None])
        return inside[found.blocked < 0].all()

    for index, value in found.values.items():
        node, x, s = graph.nodes[index], exact[index], simulated[index]
        if node.constant or np.isinf(x).any():  # a pool's padding
            continue
        for name, values, bounds in [
            ("value", x.real, value.exact.bounds),
            ("simulated value", s.real, value.simulated),
            ("error", deviation(s, x), value.error.bounds),
        ]:
            if not is_inside(values, bounds):
                yield f"the {name} of {node.op} in {graph.layers[node.layer].name}"

    layers = np.array([graph.nodes[index].layer for index in encloser.enclosed])
    for node, overflows in overflows_in(simulation, simulated):
        foreseen = found.overflowing[:, layers >= node.layer].any(1) | (found.blocked >= 0)
        if (overflows.reshape(BOXES, -1).any(1) & ~foreseen).any():
            yield f"that {node.op} in {graph.layers[node.layer].name} does not overflow"


def overflows_in(simulation, simulated):
    """Each step that rounds, and where it was given a value past its format's ends."""
    for node in simulation.program.live:
        rule = simulation.table.rules.get(node.index)
        if isinstance(rule, Round | Shifted) and not node.constant:
            x = simulation.simulator.unrounded(node, [simulated[arg] for arg in node.args]).real
            x, format = x / getattr(rule, "powers", 1), rule.rounding.format
            yield node, np.abs(x - np.clip(x, format.lowest, format.largest)) > 2 * format.smallest


def every_input(simulation, whole):
    """Each value of the input's format in the box, with points up to both ends of its cell.

    None if they are too many.
    """
    format = simulation.table.layers[0].storage
    if not format.fixed or np.prod(3 * (whole.width / format.smallest + 2)) > EXHAUSTIVE:
        return None
    axes = []
    for low, high in zip(whole.low, whole.high, strict=True):
        levels = np.arange(np.floor(low / format.smallest), np.ceil(high / format.smallest) + 1)
        near = levels[:, None] + [-0.5 + 1e-9, -1e-9, 0, 1e-9, 0.5 - 1e-9]
        axes.append(np.unique(np.clip(near * format.smallest, low, high)))
    return np.stack(np.meshgrid(*axes), -1).reshape(-1, len(axes))


def escapes_from_proof(simulation, whole, random):
    """Whether any input exceeds the bound or the ranges of the whole box, after splitting."""
    graph, found = (
        simulation.table.graph,
        WorstInputSearch(simulation, whole).run(whole.middle[None]),
    )
    results = sorted(simulation.program.results)
    proof = Prover(simulation, whole, results).prove(
        found.suspects, lambda proof: False, Allowance.SHORT_PROOF
    )
    if proof.blocked is not None:
        return
    points = every_input(simulation, whole)
    if points is None:
        points = points_in(whole.each(np.atleast_2d), random, 2000)
    exact, simulated = readings(simulation, np.concatenate([points, found.suspects]))
    (output,) = graph.outputs.values()
    errors = np.abs(deviation(simulated[output], exact[output]))
    if not (errors.reshape(len(errors), -1) <= proof.errors).all():
        yield "the bound"
    for index, (low, high) in proof.ranges.items():
        values = simulated[graph.nodes[index].args[0]].real
        if values.min() < low or values.max() > high:
            yield f"the range of {graph.layers[graph.nodes[index].layer].name}"


@np.errstate(all="ignore")
def escapes(case, seed, whole_box=False):
    """In words, all that was proved of a case, and is false."""
    simulation, box = case(seed)
    if lacks_a_rule(simulation):
        return []
    random = np.random.default_rng(seed)
    found = [*escapes_in_boxes(simulation, box, random)]
    return [*found, *escapes_from_proof(simulation, box, random)] if whole_box else found

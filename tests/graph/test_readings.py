"""Every reading has a rule for every primitive, and each rule is held to something outside it."""

import numpy as np
import pytest

from nnprec.engine.evaluate import evaluate
from nnprec.engine.model import Model, StoredSamples
from nnprec.graph.backward import backward
from nnprec.graph.builder import Builder
from nnprec.graph.flow import pulled, pushed
from nnprec.graph.noise import Noise
from nnprec.graph.primitives import PRIMITIVES, Kind
from nnprec.predict.derivatives import push
from nnprec.reference.arithmetic import DOUBLE_DOUBLE, FLOAT64, multiprecision
from tests.engine.running import simulation_of
from tests.graph.cases import CASES

EVALUATIONS, STEP = 2, 1e-6
STAIRCASES = [op for op, x in PRIMITIVES.items() if x.kind is Kind.STAIRCASE]
SMOOTH = [name for name in CASES if name not in STAIRCASES]


class Case:
    """A function's graph with its backward pass, on random inputs."""

    def __init__(self, function, *shapes):
        builder = Builder()
        xs = [builder.input(f"x{i}", shape, noise=Noise()) for i, shape in enumerate(shapes)]
        with builder.layer("f", "f"):
            y = builder.result(function(*xs))
        self.inputs, self.output = list(builder.inputs.values()), y.node.index
        self.graph = builder.finish({"y": y})
        seed = builder.emit("input", (), y.shape)
        gradients = backward(builder, {self.output: seed}, self.inputs)
        self.gradients = {i: x.node.index for i, x in gradients.items()}
        self.nodes, self.seed = builder.nodes, seed.node.index
        random = np.random.default_rng(0)
        self.feed = {
            i: random.normal(size=(EVALUATIONS, *self.nodes[i].shape))
            for i in (*self.inputs, self.seed)
        }
        self.values = evaluate(self.nodes, FLOAT64.step, self.feed)

    def change(self, input, direction):
        """Of the output, by central differences."""
        ends = (self.feed[input] + sign * STEP * direction for sign in (1, -1))
        high, low = (evaluate(self.graph.nodes, FLOAT64.step, self.feed | {input: x}) for x in ends)
        return (high[self.output] - low[self.output]) / (2 * STEP)

    def directions(self, input):
        node = self.nodes[input]
        return np.eye(node.size).reshape(-1, *node.shape)

    def operands(self, node):
        return [self.values[arg] for arg in node.args]


def test_no_primitive_is_left_out():
    cases = [Case(*each) for each in CASES.values()]
    assert {node.op for case in cases for node in case.graph.nodes} == set(PRIMITIVES)


@pytest.mark.parametrize("name", CASES)
def test_the_three_arithmetics_agree(name):
    case = Case(*CASES[name])
    for node in case.nodes:
        assert case.values[node.index].shape == (EVALUATIONS,) * (not node.constant) + node.shape
    found = []
    for arithmetic in (DOUBLE_DOUBLE, multiprecision(50)):
        feed = {i: arithmetic.lift(x) for i, x in case.feed.items()}
        found.append(arithmetic.lower(evaluate(case.nodes, arithmetic.step, feed)[case.output]))
    np.testing.assert_allclose(found[0].real, case.values[case.output], rtol=1e-12)
    np.testing.assert_allclose(found[0], found[1], rtol=1e-15)
    np.testing.assert_allclose(found[0].imag, found[1].imag, atol=1e-28 * np.abs(found[1]).max())


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("dtype", "error"), [("float32", 1e-5), ("q12.20", 1e-3)])
def test_a_simulation_rounds_it_to_its_format(name, dtype, error):
    case = Case(*CASES[name])
    feed = {i: case.feed[i] for i in case.inputs}
    samples = StoredSamples({name: feed[i] for name, i in case.graph.inputs.items()})
    y = simulation_of(Model("", case.graph, samples), {"dtype": dtype}).run(feed, 0)[case.output]
    np.testing.assert_allclose(y, case.values[case.output], rtol=error, atol=error)
    assert (y == (y.astype(np.float32) if dtype == "float32" else np.rint(y * 2**20) / 2**20)).all()


@pytest.mark.parametrize("name", SMOOTH)
def test_gradients_match_finite_differences(name):
    case = Case(*CASES[name])
    for input, gradient in case.gradients.items():
        changes = (case.change(input, x) * case.feed[case.seed] for x in case.directions(input))
        slopes = [x.reshape(EVALUATIONS, -1).sum(1) for x in changes]
        expected = np.transpose(slopes).reshape(case.feed[input].shape)
        np.testing.assert_allclose(case.values[gradient], expected, rtol=1e-6, atol=1e-8)
    assert case.gradients.keys() == set(case.inputs[:1] if name == "less" else case.inputs)


@pytest.mark.parametrize("name", SMOOTH)
def test_predicted_errors_match_finite_differences(name):
    case = Case(*CASES[name])

    def step(node, errors):
        return push(node, case.values[node.index], case.operands(node), errors, np.float64)

    input = case.inputs[0]
    error = np.random.default_rng(1).normal(size=case.feed[input].shape)
    errors = evaluate(case.graph.nodes, step, dict.fromkeys(case.inputs) | {input: error})
    np.testing.assert_allclose(errors[case.output], case.change(input, error), 1e-6, 1e-8)


@pytest.mark.parametrize("name", SMOOTH)
def test_a_mark_reaches_every_value_that_depends_on_it(name):
    case = Case(*CASES[name])

    def step(node, marks):
        if not marks:
            return np.zeros(case.values[node.index].shape, bool)
        return pushed(node, marks, np.logical_or, case.operands(node)[-1])

    input = case.inputs[0]
    for direction in case.directions(input):
        given = {input: np.broadcast_to(direction != 0, case.feed[input].shape)}
        marked = evaluate(case.graph.nodes, step, given)[case.output]
        changed = case.change(input, direction) != 0
        assert (marked >= changed).all()
        if not any(node.kind is Kind.CHOICE or node.primitive.decides for node in case.graph.nodes):
            assert (marked == changed).all()


@pytest.mark.parametrize(
    "name", ["slice", "take", "windows", "unslice", "scatter_add", "overlap_add"]
)
def test_a_mark_is_pulled_back_to_the_values_that_go_there(name):
    case = Case(*CASES[name])
    node = next(node for node in reversed(case.graph.nodes) if node.op == name)
    x, *others = case.operands(node)
    marks = np.random.default_rng(0).integers(2, size=case.values[node.index].shape)
    found = pulled(case.graph, node, node.args[0], x.shape, marks, next(iter(others), None))
    for place in np.ndindex(x.shape):
        alone = np.zeros(x.shape)
        alone[place] = 1
        assert found[place] == (FLOAT64.step(node, [alone, *others]) * marks).max()


@pytest.mark.parametrize("op", STAIRCASES)
def test_a_staircase_has_its_average_slope(op):
    case = Case(*CASES[op])
    assert (case.values[case.gradients[case.inputs[0]]] == case.feed[case.seed]).all()


def test_nothing_flows_through_a_comparison():
    assert not Case(lambda x: (x > 0.0).to_float(), (2,)).gradients

"""Changed simulations of an excerpt, against NumPy's own casts."""

from itertools import combinations

import numpy as np
import pytest

from nnprec.api.task import Task
from nnprec.diagnose.blame import find_blame
from nnprec.diagnose.intervention import (
    Excerpt,
    Intervention,
    in_precision,
    keeping_only,
    narrower,
    widened,
)
from nnprec.diagnose.ranges import Unlimited, is_past
from nnprec.numerics.formats import FLOAT32, FORMATS
from nnprec.questions.analyze.analysis import checked_measurement

# Samples of one size, so that each one's error is relative to its own norm.
X = np.random.default_rng(0).uniform(1, 2, (12, 32))
X = (X * 8 / np.linalg.norm(X, axis=1, keepdims=True)).astype(np.float32).astype(float)
FACTORS = {"a": 3.0, "b": 0.625, "c": 7.0}


def figures_of(layers, data=X, dtype="float16"):
    task = Task.load({"layers": layers}, {"data": data, "dtype": dtype})
    with task.setup() as setup:
        checked = checked_measurement(task.job.model, task.chosen_precisions(), setup)
        return checked.measured_figures()[0]


def scalings(**factors):
    return [{"type": "mul", "name": name, "constant": x} for name, x in factors.items()]


def subsets(items):
    return [frozenset(x) for size in range(len(items) + 1) for x in combinations(items, size)]


def by_hand(wide=()):
    """Each layer reads and stores in its own type. Every product here is exact in float64."""
    y = X
    for name, factor in {"input": 1.0, **FACTORS}.items():
        dtype = np.float32 if name in wide else np.float16
        y = (y.astype(dtype).astype(float) * factor).astype(dtype)
    return y.astype(float)


def errors_of(y):
    true = X * np.prod([*FACTORS.values()])
    each = np.linalg.norm(y - true, axis=1) / np.linalg.norm(true, axis=1)
    return np.linalg.norm(y - true) / np.linalg.norm(true), each


@pytest.fixture(scope="module")
def figures():
    return figures_of(scalings(**FACTORS))


@pytest.mark.parametrize("evaluations", [[0], [9, 2, 3, 2], range(12)])
def test_an_excerpt_has_the_errors_of_its_samples(figures, evaluations):
    with Excerpt(figures, evaluations) as excerpt:
        found = excerpt.sample_errors(excerpt.unchanged)
    assert found == pytest.approx(errors_of(by_hand())[1][sorted(set(evaluations))], rel=1e-5)


def test_each_set_of_layers_can_be_widened(figures):
    table = figures.simulation.table
    assert narrower(table, FLOAT32) == ["input", *FACTORS]
    with Excerpt(figures, range(12)) as excerpt:
        for wide in subsets(["input", *FACTORS]):
            change = in_precision(figures.reference, widened(table.precision, wide, FLOAT32))
            whole, each = errors_of(by_hand(wide))
            assert excerpt.part_errors(change) == pytest.approx([whole, each.max()], rel=1e-5)


def test_roundings_can_be_taken_away(figures):
    simulation, graph = figures.simulation, figures.reference.graph
    roundings = [*simulation.table.rules]
    of_input = [index for index in roundings if graph.nodes[index].layer == 0]
    only_input = X.astype(np.float16).astype(float) * np.prod([*FACTORS.values()])
    with Excerpt(figures, range(12)) as excerpt:
        assert excerpt.sample_errors(keeping_only(simulation, (), roundings)).max() < 1e-15
        found = excerpt.sample_errors(keeping_only(simulation, of_input, roundings))
    assert found == pytest.approx(errors_of(only_input)[1], rel=1e-5)


def test_formats_without_limits_keep_their_digits():
    """Powers of two change no digits, so only the input's rounding is left."""
    figures = figures_of(scalings(up=2.0**15, more=4.0, down=2.0**-17))
    with Excerpt(figures, range(12)) as excerpt:
        assert np.isinf(excerpt.sample_errors(excerpt.unchanged)).all()
        assert excerpt.part_errors(excerpt.unchanged).tolist() == [1, 1]
        change = Intervention(figures.simulation, Unlimited(excerpt.simulator).step)
        [y] = excerpt.run(change).values()
    np.testing.assert_array_equal(y.reshape(X.shape), X.astype(np.float16))


@pytest.mark.parametrize("start", range(3))
def test_blame_is_the_layers_that_hold_a_value_out_of_range(start):
    factors = [1.25] * 5
    factors[start], factors[start + 2] = 6e4, 2.0**-14
    figures = figures_of(scalings(**{f"l{i}": x for i, x in enumerate(factors)}))
    with Excerpt(figures, range(12)) as excerpt:
        blame = find_blame(excerpt, 0.0)
    assert (blame.layers, blame.wider) == ([f"l{start + i}" for i in range(3)], FLOAT32)


def test_ordinary_rounding_gets_no_blame(figures):
    with Excerpt(figures, range(12)) as excerpt:
        assert find_blame(excerpt, 0.0) is None


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_size_is_past_the_range_if_it_rounds_to_infinity(dtype):
    largest = np.finfo(dtype).max
    step = float(largest - np.nextafter(largest, dtype(0)))
    for size in float(largest) + step * np.array([-1, 0, 0.25, 0.49, 0.51, 1, 100]):
        with np.errstate(over="ignore"):
            assert is_past(FORMATS[dtype.__name__], size) == np.isinf(dtype(size))

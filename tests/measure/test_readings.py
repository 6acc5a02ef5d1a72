"""Each pair of a reference and a reading shows the error between those two, and no other."""

import pickle
from types import SimpleNamespace

import numpy as np
import pytest

from nnprec.frontends.job import load_job
from nnprec.measure.measurement import measure
from nnprec.measure.readings import simulations_of, with_input_alone
from nnprec.precision.input_error import InputError
from nnprec.questions.analyze.analysis import Setup
from tests.networks import dense, write

CLEAN = np.random.default_rng(0).uniform(1, 2, (200, 1))
RECORDED = np.rint(CLEAN * 8) / 8
WEIGHT = float(np.float16(0.7))
ROUNDED = (RECORDED * WEIGHT).astype(np.float16).astype(float)


@pytest.fixture
def pair(tmp_path):
    layers, weights = [dense(1, name="fc", bias=False)], {"fc.weight": np.array([[WEIGHT]])}
    path = write(tmp_path, layers, data=CLEAN, weights=weights, input={"quantize": {"step": 1 / 8}})
    job = load_job(path)
    precisions = job.precisions(["float16"])
    reference = Setup().reference(job.model, precisions)
    return reference, simulations_of(reference, precisions)


def is_between(errors, found, true):
    expected = np.linalg.norm(found - true) / np.linalg.norm(true)
    return errors.stats.relative_errors()[-1] == pytest.approx(expected, rel=1e-9)


def test_on_the_clean_inputs(pair):
    found = measure(*pair)
    assert is_between(*found.runs, ROUNDED, CLEAN * WEIGHT)
    assert is_between(found.inputs[InputError()], RECORDED * WEIGHT, CLEAN * WEIGHT)


def test_on_the_recorded_inputs_only_the_arithmetic_errs(pair):
    reference, simulations = pair
    found = measure(reference.on_recorded_inputs(), simulations)
    assert is_between(*found.runs, ROUNDED, RECORDED * WEIGHT) and not found.inputs


def test_anything_that_keeps_in_step_is_a_reading(pair):
    def advance(stage, wanted, see):
        for index, truth in wanted.items():
            see(index, truth.reference * 1.01)

    reference, (simulation,) = pair
    walk = SimpleNamespace(advance=advance)
    reading = SimpleNamespace(table=simulation.table, walk=lambda feed, first: walk)
    assert measure(reference, [reading]).runs[0].stats.relative_errors() == pytest.approx(0.01)


def test_a_pair_can_be_sent_to_a_worker(pair):
    reference, simulations = pair
    found = measure(*pickle.loads(pickle.dumps((reference.on_recorded_inputs(), simulations))))
    assert is_between(*found.runs, ROUNDED, RECORDED * WEIGHT)
    sent, (*_, alone) = pickle.loads(pickle.dumps((reference, with_input_alone(*pair))))
    assert is_between(measure(sent, [alone]).runs[0], RECORDED * WEIGHT, CLEAN * WEIGHT)

"""No input exceeds what is proved. `benchmarks/proofs.py` runs more cases, and every plant."""

import numpy as np
import pytest

from nnprec.graph.primitives import PRIMITIVES
from nnprec.prove import forms
from nnprec.prove.boxes import Prover
from nnprec.prove.enclosure import Encloser
from nnprec.prove.intervals import RULES, Interval
from tests.engine.running import chain, simulation_of
from tests.prove.imported import MODELS
from tests.prove.plants import planted
from tests.prove.soundness import FUNCTIONS, KINDS, escapes, function, imported, network


def test_every_primitive_that_computes_has_a_rule():
    assert set(RULES) == {name for name, x in PRIMITIVES.items() if not x.copies} - {
        "input",
        "constant",
    }


@pytest.mark.parametrize("seed", range(2 * len(FUNCTIONS)))
def test_each_primitive_in_boxes_of_every_size(seed):
    assert not escapes(function, seed)


@pytest.mark.parametrize("seed", range(4 * len(KINDS)))
def test_random_networks(seed):
    assert not escapes(network, seed, whole_box=seed < len(KINDS))


@pytest.mark.parametrize("seed", range(3 * len(MODELS)))
def test_onnx_models(seed):
    assert not escapes(imported, seed)


def test_a_product_with_a_literal_zero_is_bounded():
    """As a recurrent layer's first step has."""
    model = chain(np.ones((1, 2)), f=lambda x: x * 0.0 + x)
    simulation = simulation_of(model, {"dtype": "q4.4", "compute": "storage"})
    proof = Prover(simulation, Interval.within(np.ones(2)), []).prove(np.ones((1, 2)))
    assert proof.errors == pytest.approx(2**-5)


def test_a_substitution_that_is_cut_short_still_gives_bounds(monkeypatch):
    monkeypatch.setattr(forms, "_DEPTH", 5)
    assert not any(escapes(network, seed) for seed in range(2 * len(KINDS)))


def test_a_long_chain_takes_linear_work_and_one_table(monkeypatch):
    def encloser(length):
        layers = {f"f{i}": lambda x: x.apply("tanh").cumsum() * 0.5 for i in range(length)}
        found = Encloser(simulation_of(chain(np.ones((1, 2)), **layers), {"dtype": "q4.12"}))
        found.enclose({0: Interval.within(np.ones((1, 1, 2)))})
        return found

    monkeypatch.setattr(forms, "_DEPTH", 16)
    short, long = encloser(20), encloser(40)
    assert long.steps.work < 2.6 * short.steps.work
    assert len({*long._curves.values()}) == 1


@pytest.mark.parametrize("name", ["to nearest", "weights", "a ReLU's chord", "a curve's slope"])
def test_a_term_that_is_too_small_is_found(name):
    with planted(name):
        assert any(escapes(case, seed) for seed in range(400) for case in (function, network))

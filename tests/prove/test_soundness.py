"""No input exceeds what is proved. `benchmarks/proofs.py` runs more cases, and every plant."""

import pytest

from nnprec.graph.primitives import PRIMITIVES
from nnprec.prove.intervals import RULES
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


@pytest.mark.parametrize("name", ["to nearest", "weights", "a ReLU's chord", "a curve's slope"])
def test_a_term_that_is_too_small_is_found(name):
    with planted(name):
        assert any(escapes(case, seed) for seed in range(400) for case in (function, network))

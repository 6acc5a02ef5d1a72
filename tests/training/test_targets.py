import numpy as np
import pytest

from nnprec.errors import UserError
from nnprec.training.problem import load_problem
from tests.io.helpers import load

NETWORK = "input: {shape: 2, samples: 3}\nlayers: [{type: dense, units: 1}]\n"
Y = np.array([[1.5], [2], [-3]])


@pytest.mark.parametrize("block", ["", "train: {epochs: 7}", "train: {targets: [0, 0, 0]}"])
@pytest.mark.parametrize("given", [Y, Y[:, 0].tolist(), {"y": Y}, {"data": Y}])
def test_targets_may_be_given_in_memory(tmp_path, block, given):
    problem = load_problem(load(tmp_path, NETWORK + block), targets=given, loss_scale=4)
    assert problem.targets.tolist() == Y.tolist()


def test_targets_are_needed(tmp_path):
    job = load(tmp_path, NETWORK + "train: {epochs: 7}")
    with pytest.raises(UserError, match=r"net.yaml:3: `targets` is missing"):
        load_problem(job)
    with pytest.raises(UserError, match=r"^the targets: there are 2 targets for 3 samples"):
        load_problem(job, targets=Y[:2])

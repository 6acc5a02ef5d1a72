"""A recurrence is written out once, with few nodes a step, and only up to a limit."""

import pytest
import torch
from torch import nn

import nnprec
from nnprec.frontends.job import load_job
from nnprec.frontends.shared.importer import _BoundedBuilder
from nnprec.limits import MAX_RECURRENT_STEPS


def test_a_gru_step_costs_few_nodes_in_all_the_lowerings(monkeypatch):
    counts, emit = [], _BoundedBuilder.emit

    def counting(*arguments, **attrs):
        counts[-1] += 1
        return emit(*arguments, **attrs)

    monkeypatch.setattr(_BoundedBuilder, "emit", counting)
    for steps in (20, 40):
        counts.append(0)
        module, x = nn.GRU(3, 4, batch_first=True), torch.randn(8, steps, 3)
        load_job({"module": module}, data=x, dtypes=["float16"])
    assert 0 < counts[1] - counts[0] <= 20 * 32


@pytest.mark.parametrize("batch_first", [True, False])
def test_a_sketch_shows_whether_the_samples_are_the_steps(batch_first):
    cell = nn.RNN(3, 4, batch_first=batch_first)
    report = nnprec.analyze(lambda x: cell(x)[0], data=torch.randn(20, 20, 3), dtype="float32")
    assert any("mixes its samples" in note for note in report.assumptions) != batch_first
    assert report.runs[0].output.digits > 6


def test_too_many_steps_are_refused():
    module = nn.GRU(1, 2, batch_first=True, bidirectional=True)
    x = torch.zeros(2, MAX_RECURRENT_STEPS // 2 + 1, 1)
    with pytest.raises(nnprec.UserError, match="100,002 recurrent steps are past the limit"):
        nnprec.check(module, data=x, dtype="float16", min_digits=1)

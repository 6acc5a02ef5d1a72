"""A command traces a module in each mode that it runs, and in no other: traces are slow."""

import logging

import numpy as np
import pytest
import torch

import nnprec
from nnprec.errors import UserError
from nnprec.frontends.torch import tracing
from tests.frontends.torch.tiny_models import built, saved


class Widening(torch.nn.Module):
    """Its own cast shows only in a trace of the right mode."""

    def forward(self, x):
        return ((x.float() + 100) - 100).to(x.dtype)


DATA = {"data": np.random.default_rng(0).normal(size=(1, 64))}


@pytest.fixture
def traced(monkeypatch):
    modes, trace = set(), tracing.trace

    def noting(model, inputs, mode, record):
        modes.add(mode)
        return trace(model, inputs, mode, record)

    monkeypatch.setattr(tracing, "trace", noting)
    return modes


def in_file(dtype):
    return {"module": Widening(), "precision": {"dtype": dtype}}


def digits(report):
    return {run.dtype: run.output.digits for run in report.runs}


def test_only_the_files_dtype_is_traced(traced):
    assert nnprec.check(in_file("float16"), min_digits=3, **DATA).passed
    assert traced == {"float32", "float16"}


def test_dtypes_that_a_command_adds_or_varies_are_traced():
    wanted = digits(nnprec.analyze(Widening(), dtype="float16,bfloat16", **DATA))
    for report in (
        nnprec.compare(in_file("float32"), **DATA),
        nnprec.compare(Widening(), set="dtype=float32", **DATA),
        nnprec.compare(Widening(), vary="precision.dtype=float16,bfloat16,declared", **DATA),
    ):
        assert {name: digits(report)[name] for name in wanted} == pytest.approx(wanted)


def test_a_verdict_asks_for_text_before_any_trace(traced, tmp_path):
    model = saved(built("LlamaForCausalLM"), tmp_path)
    for command in (nnprec.check, nnprec.compare, nnprec.plan):
        with pytest.raises(UserError, match="give some with --text"):
            command(model, dtype="float16", min_digits=1)
    assert not traced


def test_export_has_its_debugging_aids_again_afterwards(monkeypatch):
    log, handlers = logging.getLogger("torch.__trace"), [logging.NullHandler()]
    monkeypatch.setattr(log, "handlers", handlers)
    nnprec.analyze(Widening(), dtype="float16", **DATA)
    assert log.handlers is handlers
    program = torch.export.export(Widening(), (torch.ones(2),))
    assert any("+ 100" in (node.stack_trace or "") for node in program.graph.nodes)

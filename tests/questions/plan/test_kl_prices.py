"""Under a limit on KL, a layer's price is what it does to the probabilities, not to the digits."""

import numpy as np
import pytest

import nnprec
from nnprec.config.budget import BudgetConfig
from nnprec.frontends.job import load_job
from nnprec.questions.analyze.analysis import Setup
from nnprec.questions.plan.prices import goals_of, price
from nnprec.verdict.budget import Budget
from tests.networks import dense, write

WIDTH, CLASSES, SAMPLES = 32, 16, 256
BRANCHES = ("shift", "signal")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """`shift` moves all the logits nearly alike, and by far more than `signal` moves any."""
    random = np.random.default_rng(0)

    def normal(*shape):
        return random.normal(size=shape) / WIDTH**0.5

    shared = 10 * normal(1, WIDTH) + 0.2 * normal(CLASSES, WIDTH)
    weights = {f"{name}.weight": normal(WIDTH, WIDTH) for name in BRANCHES}
    weights["head.weight"] = np.hstack([shared, normal(CLASSES, WIDTH)])
    layers = [
        *(dense(WIDTH, name=name, inputs=["input"], bias=False) for name in BRANCHES),
        {"type": "concat", "inputs": list(BRANCHES)},
        dense(CLASSES, name="head", bias=False),
    ]
    data = random.normal(size=(SAMPLES, WIDTH))
    folder = tmp_path_factory.mktemp("kl")
    return write(folder, layers, data=data, weights=weights, output_kind="logits")


def priced_ratio(path, **limits):
    """Of `shift`'s price in bfloat16 to `signal`'s."""
    job = load_job(path)
    precisions = job.precisions(["bfloat16"])
    reference = Setup().reference(job.model, precisions)
    tables = reference.calibration.tables(precisions)
    goals = goals_of(reference, Budget(job.model, BudgetConfig.model_validate(limits)), tables)
    prices = price(reference, tables, goals, SAMPLES)
    by_layer = dict(zip(reference.graph.modules, prices.variances[:, 0, 0], strict=True))
    return by_layer["shift"] / by_layer["signal"]


def test_each_price_follows_the_measured_figure_that_the_budget_limits(path):
    shift, signal = (
        nnprec.analyze(path, dtype="float32", set={f"layers.{name}": "bfloat16"}).runs[0].output
        for name in BRANCHES
    )
    in_kl = shift.kl_divergence / signal.kl_divergence
    in_variance = 100 ** (signal.digits - shift.digits)
    assert in_kl < 0.1 and in_variance > 10
    assert priced_ratio(path, max_kl=1e-4) == pytest.approx(in_kl, rel=0.4)
    assert priced_ratio(path, min_digits=2) == pytest.approx(in_variance, rel=0.4)

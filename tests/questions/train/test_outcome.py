"""To learn is to beat both the first weights and the best constant."""

import numpy as np
import pytest

import nnprec
from nnprec.examples import example_text
from tests.questions.train.by_hand import codes, dense, sgd, small_problem


@pytest.mark.parametrize("form", ["values", "classes", "one_hot", "soft", "sequences"])
def test_the_constant_loss_is_what_a_bias_alone_reaches(write, form):
    random = np.random.default_rng(0)
    classes = random.choice(3, (30, 2), p=[0.6, 0.3, 0.1])
    y = {
        "values": random.normal([5, -1, 0], [1, 2, 3], (30, 3)),
        "classes": classes[:, 0],
        "one_hot": np.eye(3)[classes[:, 0]],
        "soft": random.dirichlet([1, 2, 5], 30),
        "sequences": classes,
    }[form]
    x = np.tile(np.eye(2), (30, 1, 1)) if form == "sequences" else np.zeros((30, 2))
    loss = "mse" if form == "values" else "cross_entropy"
    path = write([dense("a", 3)], x, y, loss=loss, optimizer="conjugate_gradient", epochs=30)
    report = nnprec.train(path)
    run = report.runs[0]
    assert run.final_loss == pytest.approx(report.constant_loss, rel=1e-6)
    assert run.final_loss < 0.99 * run.losses[0]
    assert run.outcome == "does_not_learn"


def test_a_falling_loss_above_the_constants_is_not_learning(write):
    x = np.linspace(-1, 1, 9)
    path = write([dense("a", 1)], x, x + 10, optimizer=sgd(0.05))
    early, late = (nnprec.train(path, epochs=epochs) for epochs in (17, 100))
    assert early.runs[0].losses[0] / 10 > early.runs[0].final_loss > 5 * x.var()
    assert (early.runs[0].outcome, late.runs[0].outcome) == ("does_not_learn", "learns")
    assert f"the best constant answer has {x.var():.4f}" in early.to_text(width=200)


def test_a_rising_loss_is_not_falling_behind(write):
    """Adam's second moments underflow, and its steps are divided by eps alone."""
    layers, x, y, weights = small_problem()
    adam = {"type": "adam", "lr": 0.03, "eps": 1e-5}
    layers.append({"type": "mul", "constant": 0.05})
    report = nnprec.train(
        write(layers, x, y * 0.05, weights, optimizer=adam, epochs=20), dtype="fp16"
    )
    run = report.runs[0]
    assert report.reference.final_loss < report.constant_loss
    assert run.final_loss > run.losses[0]
    assert run.outcome == "does_not_learn"
    assert "underflow" in codes(run, "error")


def test_deep_sigmoids_learn_in_no_dtype(tmp_path):
    (path := tmp_path / "net.yaml").write_text(example_text("train-vanishing"))
    report = nnprec.train(path, dtype="float16,float64")
    assert report.constant_loss == pytest.approx(np.log(2))
    assert [(run.outcome, run.accuracy) for run in report.runs] == [("does_not_learn", 0.5)] * 2


def test_a_single_target_is_learnt_by_approaching_it(write):
    report = nnprec.train(write([dense("a", 1)], [1, 2, 3], [0.1] * 3, optimizer=sgd(0.05)))
    assert (report.constant_loss, report.runs[0].outcome) == (None, "learns")

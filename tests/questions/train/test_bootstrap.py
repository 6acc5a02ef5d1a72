import numpy as np
import pytest

import nnprec
from nnprec.frontends.job import load_job
from nnprec.questions.train.bootstrap import samplings
from nnprec.questions.train.problem import load_problem
from tests.questions.train import by_hand
from tests.questions.train.by_hand import dense, sgd, small_problem


def test_figures_match_training_each_resample_by_hand(write):
    layers, x, y, start = small_problem("cross_entropy")
    path = write(
        layers, x, y, start, loss="cross_entropy", optimizer=sgd(0.5), epochs=8, bootstrap=6
    )
    [sampling] = samplings(load_problem(load_job(path)))
    losses, rights = [], []
    for chosen in map(sampling.draw, range(6)):
        assert len(set(chosen)) < len(chosen) == len(x)
        w = start
        for _ in range(8):
            gradient = by_hand.loss_and_gradient(w, x[chosen], y[chosen])[1]
            w = {k: w[k] - 0.5 * gradient[k] for k in w}
        losses.append(by_hand.loss_and_gradient(w, x, y)[0])
        logits = np.tanh(x @ w["a.weight"].T + w["a.bias"]) @ w["b.weight"].T + w["b.bias"]
        rights.append(logits.argmax(1) == y)
    [found] = nnprec.train(path, dtype="float64").runs[0].bootstrap
    rights = np.array(rights)
    expected = [losses, rights.mean(1), *(rights[:, y == label].mean(1) for label in range(3))]
    for estimate, values in zip([found.loss, found.accuracy, *found.recall], expected, strict=True):
        assert (estimate.mean, estimate.stderr) == pytest.approx(
            (np.mean(values), np.std(values, ddof=1))
        )


def test_proportions_set_each_resamples_class_shares(write):
    y = np.repeat([0, 1], [95, 5])
    bootstrap = {"proportions": ["Balanced", [0.7, 0.3]]}
    path = write([dense("w", 1, activation="sigmoid")], np.arange(100.0), y, bootstrap=bootstrap)
    _, balanced, tilted = samplings(load_problem(load_job(path)))
    assert [*np.bincount(y[balanced.draw(0)]), *np.bincount(y[tilted.draw(1)])] == [50, 50, 70, 30]
    assert len(set(balanced.draw(0)) & set(range(95, 100))) == 5


def test_a_difference_between_dtypes_is_held_against_the_standard_error(write):
    path = write(*small_problem(), optimizer=sgd(0.01), epochs=40, bootstrap={"replicates": 8})
    report = nnprec.train(path, dtype="float32,float16,e5m3")
    verdicts = {each.dtype: each.exceeds_stderr for each in report.differences}
    assert verdicts == {"float16": False, "e5m3": True}
    assert report.runs[0].bootstrap[0].accuracy is None
    assert "larger than the standard error" in report.to_text(width=200)


@pytest.mark.parametrize(
    "keys",
    [{"optimizer": "conjugate_gradient"}, {"gradient": "snr", "optimizer": sgd(0.2)}],
    ids=str,
)
def test_it_works_with_every_method_and_with_a_short_last_batch(write, keys):
    run = nnprec.train(write(*small_problem(), epochs=3, batch_size=15, bootstrap=3, **keys)).runs[
        0
    ]
    assert run.bootstrap[0].loss.mean < run.losses[0]
    assert run.bootstrap[0].loss.stderr > 0


def test_replicates_that_diverge_are_counted(write):
    layers, x, y, start = small_problem("cross_entropy")
    path = write(layers, x * 1e6, y, start, loss="cross_entropy", epochs=2, bootstrap=True)
    report = nnprec.train(path, dtype="float16")
    [found] = report.runs[0].bootstrap
    assert (found.replicates, found.diverged, found.loss, found.accuracy) == (50, 50, None, None)
    assert "diverged, left out" in report.to_text()


@pytest.mark.parametrize("shares", [[3, 1], [75, 25], {1: 0.25, 0: 0.75}, [{0: 6, 1: 2}]], ids=str)
def test_proportions_may_be_any_weights_in_a_list_or_by_class(write, shares):
    y = np.repeat([0, 1], [95, 5])
    path = write([dense("w", 1)], np.arange(100.0), y, bootstrap={"proportions": shares})
    _, tilted = samplings(load_problem(load_job(path)))
    assert [*np.bincount(y[tilted.draw(0)])] == [75, 25]

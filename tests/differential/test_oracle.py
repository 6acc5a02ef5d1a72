"""The differential suite's own parts, which must be right before they can judge nnprec."""

from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest

from tests.differential.cases import ROUND, Case, draw
from tests.differential.evaluator import LOWEST, evaluate
from tests.differential.network import Network, Part
from tests.differential.oracle import Oracle

SAMPLES = np.random.default_rng(0).standard_normal((64, 6))


def case_of(network, **budget):
    return Case(0, "by hand", True, network, "float16", budget)


@pytest.mark.parametrize("seed", range(1, ROUND, 2))
def test_the_evaluator_computes_what_onnx_runtime_does(seed):
    network = draw(seed).network
    model = network.to_onnx()
    onnx.checker.check_model(model, full_check=True)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    expected = session.run(network.outputs, network.inputs)
    for ours, theirs in zip(evaluate(network, "float32").values(), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-3 * np.abs(theirs).max())


def test_a_wide_result_is_rounded_by_a_narrow_reader():
    net = Network()
    y = net.output(net.add("Sub", net.add("Add", net.input("x", [[0.5]]), 2048.0), 2048.0))
    assert evaluate(net, "float16")[y] == 0
    assert evaluate(net, "float16", {"/Add_0"})[y] == 0
    assert evaluate(net, "float16", {"/Add_0", "/Sub_1"})[y] == 0.5


@pytest.mark.parametrize(("constant", "stored"), [(LOWEST, -65504), (-1e9, -np.inf)])
def test_only_the_lowest_constant_follows_the_dtype(constant, stored):
    net = Network()
    y = net.output(net.add("Add", net.input("x", [[0.0]]), constant))
    assert evaluate(net, "float16")[y] == stored


def test_a_budget_decides_only_when_it_is_clear_of_the_digits():
    net = Network()
    net.output(net.add("Mul", net.input("x", SAMPLES), 1.0))  # one rounding keeps 3.68 digits
    verdicts = [Oracle(case_of(net, min_digits=each)).verdict for each in (3, 3.68, 4)]
    assert verdicts == ["pass", "close", "fail"]


@pytest.mark.parametrize(("factor", "verdict"), [(1e-9, "fail"), (1e-2, "pass"), (0, "pass")])
def test_a_tiny_feature_fails_only_if_it_is_lost(factor, verdict):
    net = Network()
    y = net.output(net.add("Mul", net.input("x", SAMPLES), [factor, 1.0, 1, 1, 1, 1]))
    net.parts.append(Part(y, 1, np.array([0])))
    assert Oracle(case_of(net, min_digits=2)).verdict == verdict


def test_padding_is_left_out_but_must_be_finite():
    def verdict(name, offset):
        net = Network()
        net.input(name, np.tile([1, 1, 1, 1, 1, 0], (64, 1)))
        shift = [0.0, 0, 0, 0, 0, offset]
        net.output(net.add("Sub", net.add("Add", net.input("x", SAMPLES), shift), shift))
        return Oracle(case_of(net, min_digits=2)).verdict

    assert verdict("attention_mask", 1e4) == "pass"
    assert verdict("gate", 1e4) == "fail"
    assert verdict("attention_mask", 1e9) == "fail"


def test_labels_are_held_to_min_agreement_or_else_to_a_tenth():
    net = Network()
    scores = net.add("Add", net.input("x", SAMPLES), 1024.0)
    net.output(net.add("ArgMax", scores, axis=1, keepdims=0))
    case = case_of(net, min_digits=2)
    assert Oracle(case).verdict == "fail"
    assert Oracle(replace(case, budget={"min_agreement": 0.5})).verdict == "pass"


def test_most_cases_are_decided_and_both_ways():
    verdicts = [Oracle(draw(seed)).verdict for seed in range(4 * ROUND)]
    assert verdicts.count("close") < 0.05 * len(verdicts)
    assert min(verdicts.count("pass"), verdicts.count("fail")) > 0.35 * len(verdicts)

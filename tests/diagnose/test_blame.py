"""Blame and advice where first order fails. Each is held to a run with the advice applied."""

import numpy as np
import pytest

import nnprec
from tests.frontends.onnx.building import normal, parse, save
from tests.networks import dense, run_of, write


def shares(run):
    return {layer.name: layer.error_share for layer in run.layers}


def cured(path, run, **options):
    """The run with the first finding's remedy, once that has given what it promised."""
    trial = run.findings[0].trial
    assert len(trial.settings) <= 3
    after = run_of(path, run.dtype, *trial.settings, **options)
    assert after.output.digits == pytest.approx(trial.digits, abs=0.01)
    return after


def storage(run, name):
    return next(layer.storage for layer in run.layers if layer.name == name)


@pytest.fixture
def experts(tmp_path):
    text = """(float[N,16] x) => (float[N,32] y) {
        scores = MatMul(x, router)
        chances = Sigmoid(scores)
        biased = Add(chances, bias)
        best, picked = TopK(biased, k)
        wide = MatMul(x, experts)
        each = Reshape(wide, shape)
        column = Unsqueeze(picked, last)
        index = Expand(column, spread)
        chosen = GatherElements <axis = 1> (each, index)
        y = ReduceSum <keepdims = 0> (chosen, first)
    }"""
    weights = {
        "router": normal(16, 8) / 4,
        "experts": normal(16, 256) / 4,
        "bias": 11 + normal(8) / 50,
    }
    shapes = {"k": [3], "shape": [-1, 8, 32], "last": [2], "first": [1], "spread": [1, 3, 32]}
    return save(tmp_path, parse(text, **weights, **shapes)), {"data": normal(128, 16)}


def test_rerouted_tokens_are_blamed_on_the_rounding_that_reroutes_them(experts):
    path, options = experts
    run = run_of(path, "bfloat16", **options)
    assert (run.findings[0].code, run.findings[0].layer) == ("decision_flip", "biased")
    assert shares(run)["biased"] > 0.8
    after = cured(path, run, **options)
    assert after.output.digits > 2 > 1 > run.output.digits
    assert storage(after, "wide") == "bfloat16"


def test_a_plan_widens_the_scoring_and_not_the_experts(experts):
    path, options = experts
    plan = nnprec.plan(path, dtype="bfloat16,float32", min_digits=2, **options).plan
    assert (plan.layers["biased"], plan.layers["wide"]) == ("float32", "bfloat16")


def interpolation(folder, columns):
    text = f"""(float[N,{columns}] flow) => (float[N,{columns}] y) {{
        at = Add(flow, column)
        left = Floor(at)
        part = Sub(at, left)
        index = Cast <to = 7> (left)
        here = Gather(signal, index)
        rise = Gather(slope, index)
        step = Mul(rise, part)
        y = Add(here, step)
    }}"""
    signal = normal(columns + 20)
    constants = {"column": np.arange(columns, dtype=np.float32) + 8, "slope": np.diff(signal)}
    return save(folder, parse(text, signal=signal, **constants)), {"data": normal(8, columns)}


def test_a_cancellation_that_leaves_the_budget_s_digits_passes(tmp_path):
    path, options = interpolation(tmp_path, 2000)
    verdict = nnprec.check(path, dtype="float32", min_digits=2, **options)
    assert verdict.passed
    assert 4 < verdict.runs[0].output.digits < 5
    assert verdict.runs[0].findings[0].code == "cancellation"
    assert nnprec.plan(path, min_digits=2, **options).plan
    assert "breaks" not in str(nnprec.analyze(path, dtype="float32", **options))


def test_a_floor_is_not_blamed_for_the_sum_before_it(tmp_path):
    path, options = interpolation(tmp_path, 3000)
    run = run_of(path, "float16", **options)
    assert shares(run)["at"] > 0.9
    assert cured(path, run, **options).output.digits > 2.5


def test_the_sine_of_a_large_phase(tmp_path):
    text = """(float[N,8] x) => (float[N,8] y) {
        t = Tanh(x) phase = Mul(t, f) s = Sin(phase) y = MatMul(s, w)
    }"""
    path, data = save(tmp_path, parse(text, f=np.float32(3000), w=normal(8, 8))), normal(64, 8)
    run = run_of(path, "float16", data=data)
    assert (run.findings[0].code, run.findings[0].layer) == ("amplification", "s")
    after = cured(path, run, data=data)
    assert after.output.digits > 3
    assert storage(after, "y") == "float16"


def test_a_loss_that_no_single_step_explains_still_gets_a_cause_and_a_remedy(tmp_path):
    path = write(tmp_path, [dense(32, "tanh", init={"type": "normal", "std": 0.6})] * 16, shape=32)
    run = run_of(path, "float16")
    assert run.output.lost_digits > 2
    assert run.findings[0].code == "amplification"
    assert cured(path, run).output.lost_digits < run.output.lost_digits / 2


def test_a_constant_factor_is_blamed_on_the_key_that_rounds_it(tmp_path):
    path = write(
        tmp_path, [{"type": "mul", "constant": 1 + 2**-11 * 0.99}], data=np.ones((8, 4)) * 2
    )
    run = run_of(path, "float16")
    assert run.sources[0].source == "storage"
    assert run_of(path, "float16", "weights=float32").output.digits == run.output.digits
    assert run_of(path, "float16", "storage=float32").output.digits > run.output.digits + 3


@pytest.mark.parametrize("constant", [3e38, 1e-40, 1e-9])
def test_float32_is_advised_for_a_constant_that_it_holds(tmp_path, constant):
    layers = [{"type": "mul", "constant": constant}]
    path = write(tmp_path, layers, data=np.random.default_rng(0).uniform(0.5, 1, (16, 4)))
    run = run_of(path, "float16")
    assert "float32" in run.findings[0].remedy
    assert cured(path, run).output.digits > 3


@pytest.mark.parametrize("settings", [(), ("clamp_constants=true",)])
def test_clamping_is_not_advised_where_it_does_not_help(tmp_path, settings):
    ones = np.ones(4)
    weights = {
        "n.running_mean": ones * 0,
        "n.running_var": ones * 4e6,
        "n.weight": ones,
        "n.bias": ones * 0,
    }
    path = write(
        tmp_path, [{"type": "batch_norm", "name": "n"}], data=normal(32, 4) * 2000, weights=weights
    )
    finding = run_of(path, "float16", *settings).findings[0]
    assert finding.code == "constant_out_of_range"
    assert "clamp" not in finding.remedy.lower()
    assert finding.trial.settings == ("layers.n=float32",)


def test_nothing_is_advised_where_no_format_helps(tmp_path):
    path = write(tmp_path, [{"type": "layer_norm", "eps": 0}], data=[[1, 2], [3, 3]])
    finding = run_of(path, "float16").findings[0]
    assert (finding.trial, finding.blamed) == (None, [])
    assert finding.remedy.startswith("No wider format helps.")


def test_a_remedy_for_every_block_is_short_and_in_the_names_of_modules(tmp_path):
    """As PyTorch's exporter writes it: nodes with numbers, and their modules in metadata."""
    steps, modules, x = [], [], "x"
    for block in range(12):
        for norm in ("input_layernorm", "post_attention_layernorm"):
            a, b, c, d, e, f = (f"node_{len(steps) + i}" for i in range(6))
            steps += [f"{a} = Mul({x}, {x})", f"{b} = ReduceMean({a}, last)", f"{c} = Sqrt({b})"]
            steps += [f"{d} = Div({x}, {c})", f"{e} = MatMul({d}, w)", f"{f} = Add({e}, {x})"]
            modules += [f"layers.{block}.{norm}"] * 4 + [f"layers.{block}.mlp", f"layers.{block}"]
            x = f
    text = f"(float[N,8] x) => (float[N,8] {x}) {{ {' '.join(steps)} }}"
    model = parse(text, last=[-1], w=normal(8, 8))
    for node, module in zip(model.graph.node, modules, strict=True):
        node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=f"['', '{module}', 'op']")
    path, data = save(tmp_path, model), normal(8, 8) * 400
    run = run_of(path, "float16", data=data)
    assert not any("node" in setting for setting in run.findings[0].trial.settings)
    after = cured(path, run, data=data)
    assert after.output.digits > 2.5
    assert storage(after, "node_4") == "float16"
    assert run_of(path, "float16", "layers.*layernorm*=float32", data=data).output.digits > 2.5
    budget = {"layers.layers.3.mlp.min_digits": 9}
    verdict = nnprec.check(path, dtype="float32", data=data, budget=budget)
    assert [violation.layer for violation in verdict.violations] == ["node_40", "node_46"]


def test_an_index_that_rounding_takes_out_of_range_is_a_finding_and_not_bad_input(tmp_path):
    text = """(float[N,4] x) => (float[N,4] y) {
        at = Mul(x, last) index = Cast <to = 7> (at) y = Gather(table, index)
    }"""
    path = save(tmp_path, parse(text, last=np.float32(2999), table=np.arange(1, 3001, dtype="f")))
    data = np.linspace(0.5, 1, 32).reshape(8, 4)
    run = run_of(path, "float16", data=data)
    assert (run.output.nonfinite_samples, run.findings[0].code) == (1, "decision_flip")
    assert cured(path, run, data=data).output.digits > 3


def test_compare_shows_a_dtype_that_breaks_again_with_its_remedy(tmp_path):
    layers = [{"type": "mul", "name": "up", "constant": 1e5}, "layer_norm", dense(64), dense(64)]
    path = write(tmp_path, layers, shape=16)
    report = nnprec.compare(path, dtype="float32,float16", min_digits=3)
    (remedied,) = report.remedied
    assert (report.cheapest, remedied.run.dtype, remedied.misses) == ("float32", "float16", [])
    assert remedied.run.output.digits == run_of(path, "float16", *remedied.settings).output.digits
    assert "float16 + remedy" in str(report)
    assert "With its remedy below, float16 does better" in str(report)

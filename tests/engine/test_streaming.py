"""However a job is cut into stages and batches, and whatever is cached, its answer is the same."""

import tracemalloc
from dataclasses import asdict

import numpy as np
import pytest

import nnprec
from tests.frontends.onnx.building import normal, parse, save
from tests.networks import SUITE, dense, mlp, repeat, run_of, skip, write

MASKED_TWICE = """(float[N,6,8] x, float[N,6] mask) => (float[N,6,8] y) {
    hidden = Sub(one, mask)
    wide = Unsqueeze(hidden, first)
    added = Mul(wide, huge)
    keys = Transpose <perm = [0, 2, 1]> (x)
    s1 = MatMul(x, keys)
    m1 = Add(s1, added)
    p1 = Softmax(m1)
    h = MatMul(p1, x)
    a = Tanh(h)
    b = Softplus(a)
    c = Sigmoid(b)
    s2 = MatMul(c, keys)
    m2 = Add(s2, added)
    p2 = Softmax(m2)
    y = MatMul(p2, x)
}"""


def in_tiny_stages(monkeypatch):
    monkeypatch.setattr("nnprec.engine.program.STAGE_VALUES", 1)
    monkeypatch.setattr("nnprec.engine.evaluate._NARROW", 0)
    monkeypatch.setattr("nnprec.reference.trace._HELD_VALUES", 0)
    monkeypatch.setattr("nnprec.engine.constants.CACHE_BYTES", 0)
    monkeypatch.setattr("nnprec.engine.constants._TINY_BYTES", 0)
    monkeypatch.setattr("nnprec.engine.program._STREAMED_VALUES", 1)
    monkeypatch.setattr("nnprec.predict.prediction._PROBE_VALUES", 2**15)


def leaves(value, path=""):
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {name: x for key, item in items for name, x in leaves(item, f"{path}/{key}").items()}
    return {path: value}


def assert_same_in_stages(monkeypatch, analyse):
    whole = leaves([asdict(run) for run in analyse().runs])
    in_tiny_stages(monkeypatch)
    near = {key: pytest.approx(x) if isinstance(x, float) else x for key, x in whole.items()}
    assert leaves([asdict(run) for run in analyse().runs]) == near


@pytest.mark.parametrize("name", ["pre-norm", "cnn", "attention", "gated", "noisy"])
def test_stages_change_no_figure(tmp_path, monkeypatch, name):
    path = write(tmp_path, **SUITE[name]())
    assert_same_in_stages(monkeypatch, lambda: nnprec.analyze(path, dtype="fp16,int8", samples=32))


def test_nor_a_mask_that_two_stages_share(tmp_path, monkeypatch):
    path = save(tmp_path, parse(MASKED_TWICE, one=np.float32(1), huge=np.float32(-1e4), first=[1]))
    data = {"x": normal(8, 6, 8), "mask": np.tile(np.float32([1, 1, 1, 1, 0, 0]), (8, 1))}
    run = run_of(path, "bfloat16", data=data)
    assert [x.name for x in run.layers if x.left_out] == ["added", "m1", "m2"]
    assert_same_in_stages(monkeypatch, lambda: nnprec.analyze(path, dtype="bfloat16", data=data))


def test_nor_a_finding(tmp_path, monkeypatch):
    layers = [dense(8, init={"type": "normal", "std": 300}), "rms_norm", *mlp(8, 4)]
    path, every_step = write(tmp_path, layers, shape=8), {"compute": "storage"}
    assert run_of(path, "float16", "compute=storage").findings[0].code == "overflow"
    assert_same_in_stages(monkeypatch, lambda: nnprec.analyze(path, dtype="fp16", set=every_step))


def test_nor_a_value_that_is_beyond_float64_between_stages(tmp_path, monkeypatch):
    text = "(float[N,4] x) => (float[N,4] y) { e = Exp(x) n = Neg(e) m = Neg(n) y = Log(m) }"
    x = normal(4, 4) + np.float32([[0], [1000], [0], [-1000]])
    in_tiny_stages(monkeypatch)
    path, dump = save(tmp_path, parse(text)), tmp_path / "dump.npz"
    nnprec.analyze(path, data=x, dtype="float32", reference="double-double", dump=dump)
    np.testing.assert_allclose(np.load(dump)["reference/y"], x, rtol=1e-12)


def test_memory_follows_the_widest_layer(tmp_path, monkeypatch):
    monkeypatch.setattr("nnprec.engine.program.STAGE_VALUES", 2**16)
    monkeypatch.setattr("nnprec.reference.trace._HELD_VALUES", 0)
    monkeypatch.setattr("nnprec.engine.constants.CACHE_BYTES", 0)
    monkeypatch.setenv("NNPREC_THREADS", "1")

    def peak(blocks):
        block = dense(512, "relu"), dense(512, name="out"), skip("out"), "rms_norm"
        path = write(tmp_path, [repeat(blocks, *block)], shape=512)
        tracemalloc.start()
        run_of(path, "float16", samples=2)
        return tracemalloc.get_traced_memory()[1], tracemalloc.stop()

    peak(1)
    assert peak(12)[0] < 1.5 * peak(3)[0]


def test_a_job_that_cannot_fit_is_refused_with_what_would(tmp_path, monkeypatch):
    monkeypatch.setenv("NNPREC_MEMORY", "2")
    path = write(tmp_path, [{"type": "attention", "heads": 4}], shape=[4000, 64])
    with pytest.raises(
        nnprec.UserError, match=r"needs about \d+.\d GB .* 2.0 GB are free"
    ) as error:
        nnprec.analyze(path, dtype="float16")
    assert "would fit" in error.value.hint


def test_the_report_says_where_the_budget_of_effort_bit(tmp_path):
    path = write(tmp_path, mlp(8, 2), shape=8)
    assert nnprec.analyze(path, dtype="float16").shortcuts == []
    report = nnprec.analyze(path, dtype="float16", samples=5000)
    assert "the prediction and the shares rest on 1,024 of the 5,000" in " ".join(
        str(report).split()
    )

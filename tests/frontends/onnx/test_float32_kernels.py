"""Operators whose usual float32 kernels lose digits: the figures, and what `verify` allows."""

import numpy as np
import pytest

import nnprec
from tests.frontends.onnx.building import load, normal, parse, runtime, save

IMAGES, ROWS = normal(4, 2, 32, 32), normal(16, 2048)
OFFSET = normal(4, 8, 12, 12) + np.float32(100)
AFFINE = {"gain": 1 + normal(8) / 4, "bias": normal(8, seed=1)}
STATISTICS = {"mean": 100 + normal(8, seed=2) / 10, "variance": 1 + normal(8, seed=3) / 10}
NORM = "y = BatchNormalization<epsilon={}>(x, gain, bias, mean, variance)"
GROUPS = "y = GroupNormalization<num_groups=2, epsilon={}>(x, gain, bias)"


def resize(size, attributes):
    """The mistake shifts the image by a thousandth of a pixel."""
    weights = {"size": [4, 2, size, size], "roi": np.float32([0, 0, 0.1, 0.2, 1, 1, 0.9, 0.7])}
    body = f"y = Resize<{attributes}>(x, roi, , size)"
    return body, IMAGES, weights, (body, IMAGES + np.diff(IMAGES, append=np.float32(0)) / 1000)


def coordinates(mode, name):
    return resize(50, f'mode="{mode}", coordinate_transformation_mode="{name}"')


# The node, its input and its weights, and the node and input of a runtime with a small mistake.
CASES = {
    "bilinear": coordinates("linear", "half_pixel"),
    "corners": coordinates("linear", "align_corners"),
    "crop": coordinates("linear", "tf_crop_and_resize"),
    "cubic": coordinates("cubic", "asymmetric"),
    "antialias": resize(21, 'mode="linear", antialias=1, exclude_outside=1'),
    "batch norm": (NORM.format(1e-5), OFFSET, AFFINE | STATISTICS, (NORM.format(1e-3), OFFSET)),
    "cumsum": (
        "y = CumSum(x, one)",
        ROWS,
        {"one": 1},
        ("y = CumSum(x, one)", ROWS.astype(np.float16).astype(np.float32)),
    ),
    "reversed": (
        "y = CumSum<reverse=1, exclusive=1>(x, one)",
        ROWS + np.float32(3),
        {"one": 1},
        ("y = CumSum<reverse=1>(x, one)", ROWS + np.float32(3)),
    ),
    "range": (
        "r = Range(start, limit, step) y = Add(x, r)",
        ROWS,
        {"start": np.float32(0), "limit": np.float32(204.75), "step": np.float32(0.1)},
        ("r = Range(start, limit, step) s = Add(r, step) y = Add(x, s)", ROWS),
    ),
}


def written(folder, body, x, weights):
    shape = ",".join(map(str, x.shape))
    return save(folder, parse(f"(float[{shape}] x) => (float[] y) {{ {body} }}", 21, **weights))


def judged(path, x, y):
    (judgement,) = nnprec.verify(path, data=x, dtype="float32", outputs={"y": y}).arrays
    return judgement


@pytest.mark.parametrize("name", CASES)
def test_the_figure_is_the_runtimes_and_a_mistake_still_shows(tmp_path, name):
    body, x, weights, (wrong_body, wrong_x) = CASES[name]
    wrong = runtime(written(tmp_path, wrong_body, x, weights), {"x": wrong_x})["y"]
    path = written(tmp_path, body, x, weights)
    found = judged(path, x, runtime(path, {"x": x})["y"])
    assert found.outcome == "ok"
    assert found.digits < 6.5
    assert found.expected_digits == pytest.approx(found.digits, abs=0.15)
    assert judged(path, x, wrong).outcome == "too_large"
    # A running total's error is one draw for each row, and the prediction is an average.
    rows = np.concatenate([np.random.default_rng(i).permuted(x, axis=-1) for i in range(8)])
    (output,) = nnprec.analyze(path, data=rows, dtype="float32").runs[0].outputs
    assert output.predicted_digits == pytest.approx(output.digits, abs=0.1)


def test_batch_norm_may_subtract_the_mean_first(tmp_path):
    body, x, weights, _ = CASES["batch norm"]
    gain, bias, mean, variance = (each[:, None, None] for each in weights.values())
    y = (x - mean) / np.sqrt(variance + np.float32(1e-5)) * gain + bias
    found = judged(written(tmp_path, body, x, weights), x, y)
    assert found.outcome == "ok"
    assert found.digits > 7


def test_group_norm_may_take_one_pass_or_two(tmp_path):
    wrong = runtime(written(tmp_path, GROUPS.format(0.1), OFFSET, AFFINE), {"x": OFFSET})["y"]
    path = written(tmp_path, GROUPS.format(1e-5), OFFSET, AFFINE)
    found = judged(path, OFFSET, runtime(path, {"x": OFFSET})["y"])
    assert found.outcome == "ok"
    assert found.expected_digits == pytest.approx(found.digits, abs=0.4)
    groups = OFFSET.reshape(4, 2, -1)
    scaled = (groups - groups.mean(-1, keepdims=True)) / np.sqrt(groups.var(-1, keepdims=True))
    y = scaled.reshape(OFFSET.shape) * AFFINE["gain"][:, None, None] + AFFINE["bias"][:, None, None]
    assert judged(path, OFFSET, y).outcome == "ok"
    assert judged(path, OFFSET, wrong).outcome == "too_large"


def test_a_local_response_norm_keeps_one_running_sum(tmp_path):
    x = np.maximum(200 * normal(4, 96, 4, 4), 0)
    path = written(tmp_path, "y = LRN<size=5>(x)", x, {})
    found = judged(path, x, runtime(path, {"x": x})["y"])
    assert found.outcome == "ok"
    assert found.expected_digits == pytest.approx(found.digits, abs=0.1)


def test_running_totals_may_be_parallel_or_wide(tmp_path):
    path = written(tmp_path, "y = CumSum(x, one)", ROWS, {"one": 1})
    parallel = ROWS.copy()
    for stride in 2 ** np.arange(11):
        parallel[:, stride:] = parallel[:, stride:] + parallel[:, :-stride]
    for y in (parallel, ROWS.cumsum(1, float).astype(np.float32)):
        assert judged(path, ROWS, y).outcome == "ok"


def test_the_graph_of_a_running_total_does_not_grow_with_its_length(tmp_path):
    def steps(x):
        return len(load(written(tmp_path, "y = CumSum(x, one)", x, {"one": 1}), x).graph.nodes)

    assert steps(normal(1, 100_000)) == steps(normal(1, 10))

"""`check --export`: the C is compiled, run, and held to what `--dump` shows of the simulation."""

import re
import subprocess

import numpy as np
import pytest

import nnprec
from nnprec.errors import UserError
from tests.firmware.random_plans import (
    ANY_ERROR,
    COMPILER,
    SANITISED,
    STRICT,
    formats,
    network,
    results_of_c,
    simulated,
)

compiles = pytest.mark.skipif(not COMPILER, reason="there is no C compiler")
READINGS = np.random.default_rng(0).normal(size=(64, 3))


def dense(units, **keys):
    return {"type": "dense", "units": units, **keys}


def exported(folder, model, readings=READINGS, **options):
    export = folder / "net.c"
    verdict = nnprec.check(model, data=readings, budget=ANY_ERROR, export=export, **options)
    assert verdict.passed
    return verdict


def assert_equal_bits(folder, model, readings=READINGS, **options):
    verdict = exported(folder, model, readings, **options)
    expected = simulated(folder, model, readings, **options)
    np.testing.assert_array_equal(results_of_c(folder, readings, SANITISED), expected)
    return verdict


@compiles
@pytest.mark.parametrize("seed", range(0, 48, 3))  # every kind of network, and every mode
def test_random_networks_give_the_simulations_bits(tmp_path, seed):
    assert_equal_bits(tmp_path, *network(seed), precision=formats(seed))


@compiles
def test_a_dense_layer_gives_what_pencil_and_paper_do(tmp_path):
    model = {"layers": [dense(1, weight=[[0.75, -1.5]], bias=[0.25])]}
    readings = np.array([[1.0, 0.25], [0.5, 0.0], [7.75, -8.0]])  # 0.625 twice, and 18.06
    exported(tmp_path, model, readings, dtype="q4.2")
    assert results_of_c(tmp_path, readings).ravel().tolist() == [0.5, 0.5, 7.75]


@compiles
@pytest.mark.parametrize("layer", ["tanh", "gelu", "leaky_relu", "softplus"])
def test_short_words_need_no_further_keys(tmp_path, layer):
    assert_equal_bits(tmp_path, {"layers": [dense(4), layer]}, dtype="q4.6")


@compiles
def test_hls_types_add_an_images_channels_in_their_own_order(tmp_path):
    layers = [{"type": "conv1d", "channels": 3, "kernel": 2}, "sigmoid", "flatten", dense(2)]
    readings = np.random.default_rng(0).normal(size=(32, 2, 5)) * 3
    assert_equal_bits(tmp_path, {"layers": layers}, readings, dtype="ap_fixed<8,2,AP_TRN,AP_SAT>")


@compiles
def test_an_exact_scaler_is_the_inputs_scale_and_offset(tmp_path):
    scaler = {"type": "standardize", "name": "z", "mean": [3000, 0.02], "std": [1700, 0.01]}
    quantize = {"bits": 10, "range": [[0, 6000], [0, 0.05]]}
    model = {"input": {"quantize": quantize}, "layers": [scaler, dense(2)]}
    readings = np.random.default_rng(0).uniform(0, [6100, 0.05], (64, 2))
    rules = {"input": "exact", "z": {"constants": "exact"}}
    assert_equal_bits(tmp_path, model, readings, precision={"dtype": "q4.12", "layers": rules})
    header = (tmp_path / "net.h").read_text()
    assert f"NET_INPUT_SCALES {{{1700 / 4096}, {0.01 / 4096}}}" in header
    assert "NET_INPUT_OFFSETS {3000.0, 0.02}" in header
    assert "standardize" not in (tmp_path / "net.c").read_text()


@compiles
def test_several_outputs_follow_one_another(tmp_path):
    model = {"layers": [dense(2, name="a"), dense(1, name="b")], "outputs": ["b", "a"]}
    options = {"dtype": "q4.12", "set": "layers.b=q4.4"}
    exported(tmp_path, model, **options)
    simulated(tmp_path, model, READINGS, **options)
    with np.load(tmp_path / "dump.npz") as dump:
        expected = np.hstack([dump["simulated/b"], dump["simulated/a"]])
    np.testing.assert_array_equal(results_of_c(tmp_path, READINGS, SANITISED), expected)


@compiles
def test_names_are_harmless(tmp_path):
    names = ["*/ oops /*", "int", "naïve??/", "a-b", "a_b"]
    columns = ["x */", "y\\", "é"]
    (tmp_path / "in.csv").write_text(",".join(columns) + "\n1,2,3\n3,1,2\n", encoding="utf-8")
    model = {"layers": [dense(3, name=name) for name in names]}
    exported(tmp_path, model, tmp_path / "in.csv", dtype="q6.10")
    results_of_c(tmp_path, READINGS)


@compiles
def test_it_needs_no_library_and_its_test_can_fail(tmp_path):
    exported(tmp_path, {"layers": [dense(4), "relu", dense(2)]}, dtype="q4.12")
    source = tmp_path / "net.c"
    assert re.findall(r"#include (.*)", source.read_text()) == ['"net.h"']
    source.write_text(source.read_text().replace("rest > half", "rest > half + 400"))
    build = [COMPILER, *STRICT, "net.c", "net_test.c", "-o", "test"]
    subprocess.run(build, cwd=tmp_path, check=True)
    done = subprocess.run([tmp_path / "test"], capture_output=True, text=True)
    assert done.returncode == 1 and "and not" in done.stdout


def test_memory_is_counted_and_buffers_are_used_again(tmp_path):
    layers = [x for units in (10, 20, 10, 20) for x in (dense(units), "relu")]
    firmware = exported(tmp_path, {"layers": [*layers, dense(1)]}, dtype="q4.12").firmware
    # A bias is so small that it may take one byte.
    weights, biases = 30 + 200 + 200 + 200 + 20, 60
    assert 2 * weights + biases <= firmware.flash_bytes <= 2 * (weights + biases)
    assert firmware.ram_bytes == 2 * (3 + 30 + 1)


@pytest.mark.parametrize(
    ("layers", "options", "cause"),
    [
        (["relu"], {"dtype": "float16"}, "the input is in float16, and not in fixed"),
        ([dense(2)], {"dtype": "q4.12", "set": "weights=int8"}, "has scales"),
        ([dense(2)], {"dtype": "q4.12", "set": "rounding=stochastic"}, "stochastically"),
        ([dense(2)], {"dtype": "q4.12", "set": "layers.input=exact"}, "not in fixed point"),
        ([dense(2)], {"dtype": "q4.12", "set": ["shifts=1,2,3", "operands=q4.4"]}, "no `operands`"),
        ([dense(2)], {"dtype": ["q4.12", "q8.8"]}, "one dtype"),
        ([dense(2)], {"dtype": "q8.40"}, r"needs \d\d bits, and C's integers have 64"),
        (["softmax"], {"dtype": "q4.12"}, "needs `exp`.*table_step"),
        (["layer_norm"], {"dtype": "q4.12"}, "'layer_norm1'"),
        (["log_softmax"], {"dtype": "q4.12"}, "end the network before"),
    ],
)
def test_what_integers_cannot_repeat_is_refused(tmp_path, layers, options, cause):
    with pytest.raises(UserError, match=cause):
        exported(tmp_path, {"layers": layers}, **options)
    assert not [*tmp_path.iterdir()]


def test_nothing_is_written_after_a_miss_or_over_an_input(tmp_path):
    model, export = {"layers": [dense(2)]}, tmp_path / "net.c"
    assert not nnprec.check(model, data=READINGS, dtype="q4.4", min_digits=5, export=export)
    assert not [*tmp_path.iterdir()]
    np.save(tmp_path / "in.npy", READINGS)
    (tmp_path / "net.h").symlink_to("in.npy")
    with pytest.raises(UserError, match="is an input"):
        exported(tmp_path, model, tmp_path / "in.npy", dtype="q4.4")
    with pytest.raises(UserError, match="identifier"):
        nnprec.check(model, data=READINGS, dtype="q4.4", min_digits=1, export=tmp_path / "a-b.c")
    assert not export.exists()


@pytest.mark.parametrize("name", ["net.c", "net.h", "net_test.c"])
def test_only_its_own_files_are_overwritten(tmp_path, name):
    model = {"layers": [dense(2)]}
    for dtype in ("q4.4", "q4.12"):
        exported(tmp_path, model, dtype=dtype)
    (tmp_path / name).write_text("void start_motor(void);")
    with pytest.raises(UserError, match="did not write this file"):
        exported(tmp_path, model, dtype="q4.4")
    with pytest.raises(UserError, match="did not write this file"):
        nnprec.plan(model, data=READINGS, dtype="fixed", min_digits=1, export=tmp_path / "net.c")
    assert (tmp_path / name).read_text() == "void start_motor(void);"


def test_a_name_that_a_layers_function_could_have_is_refused(tmp_path):
    model, export = {"layers": [dense(2, name="run")]}, tmp_path / "layer1.c"
    with pytest.raises(UserError, match="new identifier"):
        nnprec.check(model, data=READINGS, dtype="q4.4", min_digits=1, export=export)


def header_of(folder):
    return (folder / "net.h").read_text().replace("\n * ", " ")


def test_the_header_gives_the_range_that_the_proof_is_for(tmp_path):
    declared = {"columns": ["volts", "amps"], "range": [[20, 28], [-0.05, 0.05]]}
    exported(tmp_path, {"input": declared, "layers": [dense(1)]}, None, dtype="q8.8")
    assert "volts in [20, 28]: " in header_of(tmp_path)
    assert "amps in [-0.05, 0.05]: " in header_of(tmp_path)


def test_with_no_proof_the_header_gives_the_worst_error_that_was_found(tmp_path):
    layers = [dense(1, weight=[[1, 1, 1]], bias=False)]
    model = {"input": {"range": [-1, 1]}, "layers": layers}
    exported(tmp_path, model, READINGS / 20, dtype="q2.14", set="overflow=wrap")
    assert re.search(r"Nothing is proved\. .* an error of 4\. ", header_of(tmp_path))

"""Any range, input error, targets or `train:` keys give a report, or a UserError with a place."""

import json
import warnings

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nnprec
from nnprec.errors import UserError
from tests.config.test_fuzz import damaged, fuzz

DATA = [[0.5, 2], [1, 3], [0, 2.5], [0.25, 4]]
LAYERS = [{"type": "dense", "name": "fc", "units": 2, "activation": "relu"}]
ODD = st.sampled_from(
    [None, "", "?", -1, 0, 1e-320, 1e-300, 1e300, -1e300, 2**70, ".inf", ".nan", True, [], [1], {}]
)
TARGETS = [b"y\n0\n1\n1\n0\n", b"kind\ncat\ndog\ndog\ncat\n", b"0.5;0.5\n1;0\n0;1\n1;0\n"]


def mostly(*usual):
    """Most values must be sound, or the first odd one would hide all that lies behind it."""
    sound = st.one_of(x if isinstance(x, st.SearchStrategy) else st.just(x) for x in usual)
    return st.integers(0, 7).flatmap(lambda n: ODD if n == 7 else sound)


def some(required=(), **optional):
    chosen = st.lists(st.sampled_from([*optional]), max_size=4)
    return chosen.flatmap(
        lambda keys: st.fixed_dictionaries(dict(required) | {x: optional[x] for x in keys})
    )


def by_feature(one):
    return one | st.lists(one, min_size=2, max_size=2) | st.fixed_dictionaries({"a": one, "b": one})


SIZE = mostly(0.01, 1, 1e-9, 1e6, 1e39)
RANGE = by_feature(st.tuples(mostly(0, -5, -1e39), mostly(4, 100, 1e39)))
INPUT = some(
    {"columns": st.just(["a", "b"]), "samples": st.just(4)},
    data=mostly(DATA),
    range=RANGE,
    noise=some(std=by_feature(SIZE), relative=by_feature(SIZE)),
    quantize=some(
        {"bits": by_feature(mostly(1, 8, 48)), "range": RANGE}, includes_high=mostly(False)
    )
    | st.fixed_dictionaries({"step": by_feature(SIZE)})
    | st.fixed_dictionaries({"significant_digits": by_feature(mostly(1, 15))}),
    distribution=some({"type": st.just("normal")}, mean=by_feature(SIZE), std=by_feature(SIZE))
    | some({"type": st.just("uniform")}, low=by_feature(SIZE), high=by_feature(SIZE)),
)
BUDGET = some(min_digits=mostly(1), max_abs_error=by_feature(SIZE), max_proved_error=SIZE)
TRAIN = some(
    {
        "targets": mostly(
            [0, 1, 1, 0],
            ["cat", "dog", "dog", "cat"],
            st.lists(st.tuples(SIZE, SIZE), min_size=4, max_size=4),
        ),
        "loss": st.sampled_from(["cross_entropy", "cross_entropy", "mse"]),
        "steps": st.just(2),
    },
    batch_size=mostly(1, 3, 9),
    accumulate_steps=mostly(2, 50),
    gradient_dtype=mostly("bfloat16", "q8.8", "int8", "exact"),
    master_weights=mostly("float32", "e2m1", "q8.8", "int8", "exact"),
    max_grad_norm=SIZE,
    loss_scale=mostly(SIZE, "dynamic"),
    ema=mostly(some(decay=mostly(0.9, 1), dtype=mostly("e4m3", "q4.4"), update=mostly("mul_add"))),
    gradient=mostly(some({"type": st.just("snr"), "probes": mostly(2)}, std=SIZE)),
    bootstrap=some(
        {"replicates": st.just(2)}, proportions=mostly("balanced", [0, 0], by_feature(SIZE))
    ),
    optimizer=mostly(
        "conjugate_gradient",
        some({"type": st.just("sgd")}, lr=SIZE, momentum=mostly(0.9), nesterov=mostly(True)),
        some(
            {"type": st.just("adamw")},
            lr=SIZE,
            eps=SIZE,
            weight_decay=SIZE,
            betas=st.tuples(mostly(0.9), mostly(1, 0.99)),
            parameters=mostly("fc.bias", "["),
            groups=st.lists(some({"parameters": mostly("*.bias")}, lr=SIZE), max_size=1),
        ),
    ),
)
DTYPES = st.sampled_from(["float32", "float16", "q8.8", "fp8"])


def answer(folder, function, keys, **options):
    """A warning would reach the user's terminal, so it is a fault too."""
    (path := folder / "net.yaml").write_text(json.dumps({"layers": LAYERS, **keys}))
    try:
        with warnings.catch_warnings(action="error", category=RuntimeWarning):
            report = function(path, **options)
            assert json.loads(report.to_json()) and report.to_text(everything=True)
    except UserError as error:
        assert error.place, error


@settings(fuzz, max_examples=fuzz.max_examples // 2)
@given(input=INPUT, budget=BUDGET, dtype=DTYPES)
def test_ranges_and_input_errors(tmp_path, input, budget, dtype):
    answer(tmp_path, nnprec.analyze, {"input": input, "budget": budget}, dtype=dtype)


@settings(fuzz, max_examples=fuzz.max_examples // 2)
@given(train=TRAIN, dtype=DTYPES)
def test_training_keys(tmp_path, train, dtype):
    answer(tmp_path, nnprec.train, {"input": {"data": DATA}, "train": train}, dtype=dtype)


@settings(fuzz, max_examples=fuzz.max_examples // 2)
@given(content=damaged(TARGETS), loss=st.sampled_from(["cross_entropy", "mse"]))
def test_damaged_targets(tmp_path, content, loss):
    (tmp_path / "y.csv").write_bytes(content)
    train = {"targets": "y.csv", "loss": loss, "steps": 1}
    answer(tmp_path, nnprec.train, {"input": {"data": DATA}, "train": train})


def test_a_wrong_word_is_quoted_as_it_was_written():
    keys = {"input": {"data": DATA}, "layers": LAYERS, "train": {"loss": "Cross-Entrpy"}}
    with pytest.raises(UserError, match="not 'Cross-Entrpy'"):
        nnprec.train(keys)

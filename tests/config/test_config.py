import json
import zipfile

import jsonschema
import pytest
from ruamel.yaml import YAML

import nnprec
from nnprec.config.file import Config
from nnprec.errors import UserError
from nnprec.examples import example_names, example_text
from tests.loading import load, parameters, refusal

HEAD = "input: 4\nlayers:\n"
NET = HEAD + "- {type: dense, name: fc, units: 3}\n"
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(12))
MERGE_BOMB = "a0: &a0 {x: 1}\n" + "".join(
    f"a{i + 1}: &a{i + 1} {{<<: [{f'*a{i}, ' * 9}]}}\n" for i in range(12)
)

MISTAKES = [
    (NET + "sede: 1", 4, "unknown key 'sede' (did you mean 'seed'?)"),
    (HEAD + "- type: dense\n  unit: 3", 4, "unknown key 'unit' (did you mean 'units'?)"),
    (HEAD + "- {type: dense, units:3}", 3, "put a space after the colon"),
    (NET + "seed: 1\nseed: 2", 5, "'seed' is given twice"),
    (HEAD + "- {type: dense, units: 3, out_features: 4}", 3, "'units' is given twice"),
    (HEAD + "- relu\n- dence", 4, "unknown layer type 'dence' (did you mean 'dense'?)"),
    (HEAD + "- {units: 3}", 3, "needs a `type`"),
    (HEAD + "- relu\n- dense", 4, "`units` is missing"),
    (HEAD + "- type: dense\n  units: many", 4, "`units` must be a whole number, not 'many'"),
    (HEAD + "- {type: dense, units: true}", 3, "a whole number"),
    (HEAD + "- {type: dense, units: 2.5}", 3, "a whole number"),
    (HEAD + "- {type: dense, units: 0}", 3, "at least 1, not '0'"),
    (HEAD + "- {type: dense, units: 2, bias: maybe}", 3, "true or false"),
    (HEAD + "- {type: dense, units: 2, activation: dropout}", 3, "not an activation"),
    (HEAD + "- {type: dense, units: 2, activation: flatten}", 3, "not an activation"),
    (HEAD + "- {type: dense, units: 2, init: {type: he, std: 2}}", 3, "'he' has no `std`"),
    (HEAD + "- {type: dense, units: 2, in_features: 5}", 3, "5 inputs, but gets 4"),
    (HEAD + "- {type: dense, units: 2, weight: [[1, 2]]}", 3, "shape [2, 4]"),
    (HEAD + "- {type: softmax, variant: fast}", 3, "'stable' or 'naive', not 'fast'"),
    (HEAD + "- {type: softmax, axis: 0}", 3, "0 is the batch"),
    (HEAD + "- {type: layer_norm, eps: nan}", 3, "`eps` must be"),
    (HEAD + "- {type: layer_norm, eps: -1}", 3, "at least 0"),
    (HEAD + "- {type: add, constant: [[1], [1, 2]]}", 3, "equal lengths"),
    (HEAD + "- add", 3, "two `inputs`, or a `constant`"),
    (HEAD + "- {type: reshape, shape: [3]}", 3, "[4] cannot become [3]"),
    (HEAD + "- {type: conv2d, channels: 2, kernel: 3}", 3, "[channels, height, width], not [4]"),
    (HEAD + "- {type: conv1d, channels: 2, kernel: 3, padding: full}", 3, "same or valid"),
    (HEAD + "- attention", 3, "[length, width]"),
    (NET + "- {type: add, inputs: [input, fc]}", 4, "the shapes [4] and [3] do not match"),
    (NET + "- {type: add, inputs: [fc, fcc]}", 4, "named 'fcc' (did you mean 'fc'?)"),
    (NET + "- {type: relu, inputs: [fc, fc]}", 4, "at most 1"),
    (NET + "- {type: relu, name: fc}", 4, "'fc' is already taken"),
    (NET + "- {type: relu, name: input}", 4, "'input' is already taken"),
    (NET + "- {type: relu, inputs: input}", 3, "nothing uses the result of 'fc'"),
    (NET + "- {type: embedding, vocabulary: 3, width: 2}", 4, "takes the input's indices"),
    (NET + "onnx: m.onnx", 2, "has its own layers"),
    (NET + "precision:\n  dtype: flaot16", 5, "did you mean 'float16'?"),
    (NET + "precision:\n  order: random", 5, "unknown order"),
    (NET + "precision:\n  storage: mxfp4", 5, "has scales"),
    (NET + "precision:\n  layers:\n    fc: float32\n    fx: half", 7, "no layer matches 'fx'"),
    (NET + "precision:\n  layers:\n    fc: {acumulate: half}", 6, "did you mean 'accumulate'?"),
    (NET + "precision:\n  layers:\n    *.fc: half", 6, "put quotes round a glob"),
    (NET + "budget:\n  min_digits: .nan", 5, "`min_digits` must be"),
    (NET + "budget:\n  min_digits: inf", 5, "`min_digits` must be"),
    (NET + "budget:\n  max_lost_digits: 1\n  min_digits:", 6, "has no value"),
    (NET + "budget:\n  min_agreement: 99", 5, "at most 1"),
    (NET + "budget:\n  layers: {fx: {min_digits: 1}}", 5, "no layer matches"),
    ("layers: [relu]\ninput:\n  samples: 3", 3, "shape of 'input' is not known"),
    ("layers: [relu]\ninput: {shape: [1,024]}", 2, "thousands separator"),
    ("layers: [relu]\ninput: {shape: 2, distribution: {type: uniform, low: 2}}", 2, "above"),
    ("layers: [relu]\ninput: {data: x.npy, distribution: normal}", 2, "not both"),
    ("input: 4\nlayers: []", 2, "`layers` is empty"),
    ("input: 4", 1, "there is no network"),
    ("input:\n\tshape: 4", 2, "not tabs"),
    ("name: a\ninput:\N{NO-BREAK SPACE}\n  shape: 4", 3, "no-break space"),
    ("input: [4\nlayers: [relu]", 2, "not valid YAML"),
    (NET + "---\n" + NET, 4, "not valid YAML"),
    (NET + "name: !!python/object/apply:os.getcwd []", 4, "tag"),
    ("layers: [relu]\ninput: [100000, 100000]", 2, "past the limit"),
    ("layers: [relu]\ninput: {shape: 2, samples: 1e12}", 2, "at most 100,000,000"),
    (HEAD + "- {type: dense, units: 1e5}\n" * 2, 4, "parameters are past the limit"),
    (HEAD + "- {type: repeat, times: 999, layers: [{type: dense, units: 2e4}]}", 3, "the limit"),
    (HEAD + "- {type: repeat, times: 1e6, layers: [relu]}", 2, "1,000,000 layers"),
    (HEAD + "- {type: repeat, times: 99, layers: [{type: cat, from: [input, input]}]}", 3, "limit"),
    ("a: " + "[" * 5000, 1, "nested more than"),
    ("a: &a [*a]", 1, "nested more than"),
    (BOMB, 1, "expands to more than"),
    (MERGE_BOMB, 1, "expands to more than"),
]  # fmt: skip


@pytest.mark.parametrize(("text", "line", "cause"), MISTAKES, ids=[m[2] for m in MISTAKES])
def test_a_mistake_is_named_with_its_line(tmp_path, text, line, cause):
    message = refusal(tmp_path, text)
    assert message.startswith(f"net.yaml:{line}: ")
    assert cause in message


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"# nothing", "empty"),
        (b"- relu", "expected YAML keys"),
        (b"\x93NUMPY\x01\x00", "UTF-8"),
        (b"#" * 2**21, "at most"),
    ],
    ids=range(4),
)
def test_a_file_that_is_no_config(tmp_path, content, cause):
    assert cause in refusal(tmp_path, content)


@pytest.mark.parametrize("name", ["model.zip", "model", "model.yaml"])
@pytest.mark.parametrize("size", [10, 2**21])
def test_a_binary_file_is_told_what_a_model_may_be(tmp_path, name, size):
    with zipfile.ZipFile(tmp_path / name, "w") as archive:
        archive.writestr("weights", b"w" * size)
    with pytest.raises(
        UserError, match=r"binary file, and MODEL must be a YAML, ONNX or GGUF file"
    ):
        nnprec.analyze(tmp_path / name)


def test_text_in_another_encoding_is_not_called_binary(tmp_path):
    message = refusal(tmp_path, f"name: größe\n{NET}".encode("cp1252"))
    assert "not valid YAML" in message and "UTF-8" in message


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_spellings_give_the_same_network(tmp_path, encoding):
    clean = (
        "input: {shape: [100]}\nlayers: [{type: dense, units: 3}, {type: layer_norm, eps: 0.001}]"
    )
    typed = (
        "Input: 1e2\r\nLayers:\r\n- <<: {Type: nn.Linear, units: 9}\r\n  units: '3'\r\n"
        "- {type: LayerNorm, Epsilon: 1E-3, variant: Two-Pass}\r\nprecision:\r\nbudget:\r\n"
    )
    jobs = load(tmp_path, clean), load(tmp_path, typed.encode(encoding))
    assert str(jobs[0].model.graph) == str(jobs[1].model.graph)
    assert jobs[1].config.layers[1].eps == 0.001


def test_names_stay_as_typed(tmp_path):
    job = load(tmp_path, HEAD + "- {type: dense, name: 0, units: 2}\n- {type: relu, name: 1.10}")
    assert set(parameters(job.model.graph)) == {"0.weight", "0.bias"}
    assert list(job.model.graph.outputs) == ["1.10"]


@pytest.fixture(scope="module")
def validator():
    schema = json.loads(json.dumps(Config.model_json_schema()))
    jsonschema.Draft202012Validator.check_schema(schema)
    return jsonschema.Draft202012Validator(schema)


@pytest.mark.parametrize("name", example_names())
def test_the_schema_accepts_each_example(validator, name):
    document = YAML(typ="safe").load(example_text(name))
    validator.validate(document)
    with pytest.raises(jsonschema.ValidationError):
        validator.validate({**document, "layers": [{"type": "dense", "unit": 3}]})


def test_the_schema_accepts_short_forms(validator):
    document = {
        "input": {"shape": 4, "noise": 0.1, "distribution": "uniform"},
        "layers": ["relu", {"type": "dense", "units": 1, "init": "he", "bias": [1]}],
        "precision": {"dtype": ["half"], "layers": {"*": "float32"}},
    }
    validator.validate(document)


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ("input: {shape: 2, noise: {std: 0,5}}", "with a decimal point"),
        ("input:\n  shape: 2\n  noise: 0,01", "with a decimal point"),
        ("input: {shape: 2, range: [\N{MINUS SIGN}20, 20]}", "a plain minus"),
        ("input: 2\nbudget:\n  max_abs_error: 0,05", "with a decimal point"),
        ('input: {data: "C:\\Users\\x.csv"}', "give a path single quotes"),
    ],
)
def test_a_habit_from_other_programs_is_named(tmp_path, keys, said):
    with pytest.raises(UserError, match=said):
        load(tmp_path, f"{keys}\nlayers: [relu]")

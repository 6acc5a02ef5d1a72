import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from jsonschema import validate
from safetensors.numpy import load_file

import nnprec
from nnprec.cli import main
from tests.questions.train import by_hand
from tests.questions.train.by_hand import dense, sgd, small_problem

NETWORK = """\
input: {data: [[0, 1], [1, 0], [1, 1]]}
layers: [{type: dense, name: fc, units: 2}]
train:
  epochs: 2
"""


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        with pytest.raises(SystemExit) as ended:
            main([*map(str, arguments)])
        return ended.value.code, *capsys.readouterr()

    return run


def test_json_has_the_promised_fields(cli, write):
    path = write(*small_problem(), epochs=9)
    status, out, _ = cli("train", path, "--dtype", "BF16", "--epochs", 3, "--json")
    schema = Path(__file__).parents[3] / "docs/schemas/training.schema.json"
    validate(json.loads(out), json.loads(schema.read_text()))
    [run] = json.loads(out)["runs"]
    assert (status, run["dtype"], len(run["losses"])) == (0, "bfloat16", 3)
    assert {"final_loss", "findings"} <= run.keys()
    assert [layer["name"] for layer in run["layers"]] == ["a", "b"]
    assert {"gradient_rms", "gradient_digits", "lost_updates"} <= run["layers"][0].keys()


def test_saved_weights_are_the_trained_ones_and_analyze_reads_them(cli, write):
    layers, x, y, _ = small_problem()
    path = write([*layers, "batch_norm"], x, y, optimizer=sgd(0.1), epochs=5)
    final = json.loads(cli("train", path, "--save", "w.safetensors", "--json")[1])["runs"][0]
    again = nnprec.train(path, weights="w.safetensors", epochs=1).runs[0]
    assert again.losses[0] == final["final_loss"]
    status, out, _ = cli("analyze", path, "--weights", "w.safetensors", "--dtype", "float32")
    assert status == 0
    assert "Weights were read from w.safetensors." in out

    path = write(layers, x, y, optimizer=sgd(0.1), epochs=5)
    run = nnprec.train(path, dtype="float64", save="w.safetensors").runs[0]
    assert by_hand.loss_and_gradient(load_file("w.safetensors"), x, y)[0] == pytest.approx(
        run.final_loss
    )


def test_every_report_format_keeps_names_as_text(cli, write):
    _, x, y, _ = small_problem()
    layers = [dense("<script>", 4), dense("=1+1", 4), dense("[/x]a|b", 3)]
    path = write(layers, x, y, optimizer=sgd(1e-5), epochs=3, bootstrap=2)
    reports = [f"--report=r.{ending}" for ending in ("html", "md", "csv", "xml", "json")]
    status, out, _ = cli("train", path, "--dtype", "bfloat16,float32", *reports)
    assert status == 0
    assert "[/x]a|b" in out
    assert max(map(len, out.splitlines())) <= 80
    page = Path("r.html").read_text()
    assert "<script>" not in page
    assert "data:image/svg+xml" in page
    assert "'=1+1" in Path("r.csv").read_text()
    assert int(ElementTree.parse("r.xml").getroot().get("failures")) > 0


def test_an_interrupt_leaves_files_as_they_were(write, tmp_path):
    def interrupt(stage, done, total):
        if "float32" in stage and done == 2:
            raise KeyboardInterrupt

    path, saved = write(*small_problem(), epochs=3), tmp_path / "w.safetensors"
    saved.write_bytes(b"earlier")
    before = sorted(tmp_path.iterdir())
    with pytest.raises(KeyboardInterrupt):
        nnprec.train(path, save=saved, report=tmp_path / "r.json", progress=interrupt)
    assert (sorted(tmp_path.iterdir()), saved.read_bytes()) == (before, b"earlier")


@pytest.mark.parametrize(
    ("targets", "files"),
    [
        ("[[1, 0], [0, 1], [0, 1]]", {}),
        ("y.csv", {"y.csv": "label\n0\n1\n1\n"}),
        ("y.csv", {"y.csv": "1;0\n0;1\n0;1\n"}),
        ("{data: t.csv, column: LABEL}", {"t.csv": "id,x,label\na,5,0\nb,6,1\nc,7,1\n"}),
        ("{data: t.csv, columns: [no, yes]}", {"t.csv": "yes,x,no\n0,5,1\n1,6,0\n1,7,0\n"}),
        ("{data: t.csv, columns: [y, Y]}", {"t.csv": "Y,x,y\n0,5,1\n1,6,0\n1,7,0\n"}),
    ],
)
def test_targets_may_be_given_in_many_ways(cli, targets, files):
    def losses(targets):
        Path("net.yaml").write_text(f"{NETWORK}  loss: cross_entropy\n  targets: {targets}\n")
        return nnprec.train("net.yaml").runs[0].losses

    for name, text in files.items():
        Path(name).write_text(text)
    assert losses(targets) == losses("[0, 1, 1]")


def test_cross_entropy_takes_the_logits_under_a_softmax(write):
    layers, x, y, start = small_problem("cross_entropy")
    report = nnprec.train(write([*layers, "softmax"], x, y, start, loss="cross_entropy", epochs=1))
    assert report.reference.losses[0] == pytest.approx(by_hand.loss_and_gradient(start, x, y)[0])


CLASSES = "  loss: cross_entropy\n  targets: [0, 1, 1]\n"


@pytest.mark.parametrize(
    ("keys", "options", "message"),
    [
        ("", "", "net.yaml:4: `targets` is missing"),
        ("  targets: [0, 1, 1]\n", "", "class numbers take `loss: cross_entropy`"),
        (CLASSES.replace("1, 1", "1"), "", "2 targets for 3 samples"),
        (CLASSES.replace("1, 1", "1, 1, 0"), "", "4 targets for 3 samples"),
        (
            CLASSES.replace("1, 1", "1, 2"),
            "",
            "sample 2 has 2, but classes are numbered from 0 to 1",
        ),
        (CLASSES.replace("1, 1", "0.5, 1"), "", "sample 1 has 0.5"),
        (CLASSES.replace("[0, 1, 1]", "[[0, 1], [1, 1], [1, 0]]"), "", "sample 1 has the sum 2"),
        ("  targets: nan.npy\n", "", "nan.npy: sample 0 has NaN"),
        ("  targets: two.npz\n", "", "cannot tell which array"),
        ("  targets: missing.npy\n", "", "missing.npy: cannot read"),
        ("  targets: {data: y.csv, columns: labl}\n", "", "did you mean 'label'?"),
        (
            CLASSES + "  optimizer: {type: adam, momentum: 0.9}\n",
            "",
            ":7: 'adam' has no `momentum`",
        ),
        (CLASSES + "  optimizer: {type: sgd, momentum: 1}\n", "", "`momentum` must be"),
        (CLASSES + "  gradient: {type: backprop, std: 1}\n", "", "'backprop' has no `std`"),
        (CLASSES + "  bootstrap: {proportions: [1]}\n", "", "each of 2 classes, not 1"),
        (CLASSES + "  bootstrap: {proportions: [0, 0]}\n", "", "`proportions` needs a share above"),
        (CLASSES + "  bootstrap: {proportions: [1, -1]}\n", "", "`proportions` must be at least 0"),
        (CLASSES + "  bootstrap: {proportions: {1: 0.5}}\n", "", "no share for class 0"),
        (CLASSES + "  bootstrap: {proportions: {0: 1, cat: 1}}\n", "", "'cat', which is no class"),
        (CLASSES + "  optimizer: conjugate_gradient\n", "--learning-rate 1", "--learning-rate: "),
        (CLASSES, "--loss-scale nan", "--loss-scale: "),
        (CLASSES, "--loss-scale big", "must be a number, or dynamic, not 'big'"),
        (CLASSES, "--train momentum=0.9", "--train momentum=0.9: 'adam' has no `momentum`"),
        (CLASSES, "--train ema.decay=1", "`decay` must be"),
        (CLASSES, "--train optimizer.parameters=fx", "no parameter matches 'fx'"),
        (CLASSES + "  max_grad_norm: 1\n", "--train optimizer=conjugate_gradient", ":7: "),
        (CLASSES, "--epochs 0", "--epochs: "),
        (CLASSES, "--master-weights float33", "--master-weights: "),
        (CLASSES, "--dtype int8", "--set accumulate=float32"),
        (CLASSES, "--save w.pt", "must end in .safetensors"),
        (CLASSES, "--save w.safetensors --dtype fp16,bf16", "a file holds one dtype"),
        ("  loss: cross_entropy\n  targets: y.csv\n", "--report y.csv", "is an input"),
    ],
)
def test_mistakes_get_their_place_and_cause(cli, keys, options, message):
    np.save("nan.npy", np.full((3, 2), np.nan))
    np.savez("two.npz", x=np.zeros((3, 2)), z=np.zeros((3, 2)))
    Path("y.csv").write_text("label\n0\n1\n1\n")
    Path("net.yaml").write_text(NETWORK + keys)
    status, out, err = cli("train", "net.yaml", *options.split())
    assert (status, out) == (2, "")
    assert message in err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("input: 2\nlayers: [relu]", "there is no `train:` block"),
        ("input: {data: [1]}\nlayers: [relu]\ntrain: {targets: [1]}", "no weights to train"),
        (NETWORK.replace("units: 2", "units: 1") + CLASSES, "two classes take 2 units"),
        (
            "input: {data: [[[1, 2], [3, 4]]]}\nlayers: [{type: softmax, axis: 1}]\n"
            "train: {targets: [[0, 1]], loss: cross_entropy}",
            "classes along the last axis",
        ),
    ],
)
def test_networks_that_cannot_be_trained_are_refused(cli, text, message):
    Path("net.yaml").write_text(text)
    status, _, err = cli("train", "net.yaml")
    assert status == 2
    assert message in err


def test_keys_are_set_one_at_a_time_and_the_others_stay(cli):
    groups = "groups: [{parameters: '*.bias', lr: 0}]"
    keys = (
        f"  steps: 9\n  optimizer: {{type: adam, lr: 0.5, {groups}}}\n  ema: {{dtype: float16}}\n"
    )
    Path("net.yaml").write_text(NETWORK + CLASSES + keys)
    settings = ["optimizer=adamw", "weight_decay=0.25", "ema.decay=0.9999", "epochs=4"]
    out = cli("train", "net.yaml", "--json", *(f"--train={x}" for x in settings))[1]
    report = json.loads(out)
    assert report["optimizer"].startswith("adamw (learning_rate=0.5, ")
    assert ("weight_decay=0.25" in report["optimizer"], report["steps"]) == (True, 4)
    [run] = report["runs"]
    assert [x["never_moved"] for x in run["parameters"]] == [0, 1]
    assert [(x["code"], x["options"], x["cured"]) for x in run["findings"]] == [
        ("stuck_average", ["--train ema.dtype=float32"], True)
    ]

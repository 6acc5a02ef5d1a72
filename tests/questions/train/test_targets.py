import numpy as np
import pytest

import nnprec
from nnprec.errors import UserError
from nnprec.questions.train.bootstrap import samplings
from nnprec.questions.train.problem import load_problem
from tests.loading import load

NETWORK = "input: {shape: 2, samples: 3}\nlayers: [{type: dense, units: 1}]\n"
Y = np.array([[1.5], [2], [-3]])


@pytest.mark.parametrize("block", ["", "train: {epochs: 7}", "train: {targets: [0, 0, 0]}"])
@pytest.mark.parametrize("given", [Y, Y[:, 0].tolist(), {"y": Y}, {"data": Y}])
def test_targets_may_be_given_in_memory(tmp_path, block, given):
    problem = load_problem(load(tmp_path, NETWORK + block), targets=given, loss_scale=4)
    assert problem.targets.tolist() == Y.tolist()


def test_targets_are_needed(tmp_path):
    job = load(tmp_path, NETWORK + "train: {epochs: 7}")
    with pytest.raises(UserError, match=r"net.yaml:3: `targets` is missing"):
        load_problem(job)
    with pytest.raises(UserError, match=r"^the targets: there are 2 targets for 3 samples"):
        load_problem(job, targets=Y[:2])


FLOWERS = "length,species,width\n5.1,virginica,3.5\n4.9,setosa,3\n6.3,none,2.5\n5,setosa,3.6\n"
NAMES = ["virginica", "setosa", "none", "setosa"]


def flowers(folder, train, units=3, text=FLOWERS, input="columns: [length, width]", **options):
    (folder / "iris.csv").write_text(text)
    network = f"input: {{data: iris.csv, {input}}}\nlayers: [{{type: dense, units: {units}}}]\n"
    return load_problem(load(folder, f"{network}train: {{{train}}}"), **options)


@pytest.mark.parametrize(
    ("targets", "labels"),
    [
        ("{data: iris.csv, columns: species}", ""),
        ("[virginica, setosa, none, setosa]", ""),
        ("y.csv", "species\nvirginica\nsetosa\nnone\nsetosa\n"),
        ("{data: y.csv, columns: kind}", "Flowers\n\nkind\nvirginica\nsetosa\nnone\nsetosa\n"),
        ("{data: y.csv, header: false}", "virginica\nsetosa\nnone\nsetosa\n"),
        ("y.csv", "Flowers\n\nkind\nvirginica\nsetosa\nnone\nsetosa\n"),
        ("y.csv", "# Of 2024\n# By hand\nkind\nvirginica\nsetosa\nnone\nsetosa\n"),
        ("y.csv", "sep=;\nkind\nvirginica\nsetosa\nnone\nsetosa\n"),
        ("y.csv", "kind\r\r\nvirginica\r\r\nsetosa\r\r\nnone\r\r\nsetosa\r\r\n"),
        ("y.csv", ",species\n0,virginica\n1,setosa\n2,none\n3,setosa\n"),
    ],
)
def test_class_names_are_numbered_in_sorted_order(tmp_path, targets, labels):
    (tmp_path / "y.csv").write_text(labels)
    problem = flowers(tmp_path, f"targets: {targets}, loss: cross_entropy")
    assert problem.targets.tolist() == [2, 1, 0, 1]
    assert "0 for none, 1 for setosa, 2 for virginica." in problem.assumptions[-1]


@pytest.mark.parametrize("given", [NAMES, np.array(NAMES), np.array(NAMES, object)])
def test_mse_takes_class_names_as_one_hot_rows(tmp_path, given):
    assert flowers(tmp_path, "", targets=given).targets.tolist() == np.eye(3)[[2, 1, 0, 1]].tolist()


def test_two_names_are_0_and_1_for_one_output(tmp_path):
    (tmp_path / "y.csv").write_text("yes\nno\nno\nyes\n")
    assert flowers(tmp_path, "targets: y.csv", 1).targets.tolist() == [[1], [0], [0], [1]]


@pytest.mark.parametrize(
    "names",
    [
        ["type 1", "type 2", "type 2", "type 1"],
        ["caf\xe9", "th\xe9  vert", "the\u0301\xa0vert", "cafe\u0301"],
    ],
)
def test_names_may_have_digits_spaces_and_accents(tmp_path, names):
    (tmp_path / "y.csv").write_text("\n".join(["kind", *names]), encoding="utf-8-sig")
    problem = flowers(tmp_path, "targets: y.csv, loss: cross_entropy")
    assert problem.targets.tolist() == [0, 1, 1, 0]


def test_proportions_take_class_names(tmp_path):
    train = "bootstrap: {proportions: {virginica: 2, none: 1, setosa: 1}}"
    assert samplings(flowers(tmp_path, train, targets=NAMES))[1].proportions == (0.25, 0.25, 0.5)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("5,setosa", "5,Setosa", "there are 4 classes, but the output has 3: 'Setosa', 'none'"),
        ("none", "", "iris.csv:4: column 'species' has no value"),
        ("none", "NA", "iris.csv:4: column 'species' has no value, only 'NA'"),
        ("none", "2", "iris.csv:2: column 'species' has 'virginica', not a finite number"),
    ],
)
def test_slips_among_class_names(tmp_path, old, new, message):
    with pytest.raises(UserError) as caught:
        flowers(
            tmp_path, "targets: {data: iris.csv, columns: species}", 3, FLOWERS.replace(old, new)
        )
    assert message in str(caught.value)


WEATHER = "wind,Temp,rain\n3,21.5,0\n7,14,2.5\n"


@pytest.mark.parametrize("input", ["", "exclude_columns: Temp", "columns: [wind, rain]"])
@pytest.mark.parametrize("file", ["iris.csv", "sub/../iris.csv"])
def test_a_target_column_is_never_an_input(tmp_path, file, input):
    (tmp_path / "sub").mkdir()
    problem = flowers(tmp_path, f"targets: {{data: {file}, columns: temp}}", 1, WEATHER, input)
    assert problem.inputs.tolist() == [[3, 0], [7, 2.5]]
    assert problem.targets.tolist() == [[21.5], [14]]
    assert "The inputs are the columns wind, rain, in this order." in problem.assumptions


def test_a_target_column_cannot_be_asked_for_as_an_input(tmp_path):
    with pytest.raises(UserError, match="names 'Temp', which is a target"):
        flowers(tmp_path, "targets: {data: iris.csv, columns: temp}", 1, WEATHER, "columns: Temp")


def test_an_autoencoders_targets_are_its_whole_file(tmp_path):
    problem = flowers(tmp_path, "targets: iris.csv", 3, WEATHER, "")
    assert problem.inputs.tolist() == problem.targets.tolist() == [[3, 21.5, 0], [7, 14, 2.5]]


@pytest.mark.parametrize("shape", ["", ", shape: 2"])
def test_every_command_leaves_a_column_of_class_names_out(tmp_path, shape):
    (tmp_path / "iris.csv").write_text(FLOWERS)
    (path := tmp_path / "net.yaml").write_text(
        f"input: {{data: iris.csv{shape}}}\nlayers: [{{type: dense, units: 3}}]\n"
        "train: {targets: {data: iris.csv, columns: species}, loss: cross_entropy, epochs: 2}"
    )
    saved = tmp_path / "saved.safetensors"
    reports = [nnprec.train(path, save=saved), nnprec.analyze(path, weights=saved, dtype="float32")]
    for report in reports:
        assert "The inputs are the columns length, width, in this order." in report.assumptions

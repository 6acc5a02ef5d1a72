"""A recipe must narrow something where it is given."""

from pathlib import Path

import pytest

import nnprec

NO_PRODUCTS = {"input": {"shape": 8, "samples": 8}, "layers": ["layer_norm"]}


@pytest.mark.parametrize(
    ("recipe", "plain"), [("int8", "q4.4"), ("fp8", "float8_e4m3fn"), ("tf32", "tf32")]
)
def test_a_recipe_for_the_input_is_exit_2_with_advice_that_works(cli, recipe, plain):
    result = cli(f"analyze net.yaml --dtype float64 --set layers.input={recipe}")
    assert result.status == 2
    assert f"set layers.input.storage={plain};" in result.err
    advised = cli(f"analyze net.yaml --dtype float64 --set layers.input.storage={plain} --json")
    assert advised.json["runs"][0]["output"]["digits"] < 4


@pytest.mark.parametrize(
    ("block", "options", "status"),
    [
        ("{dtype: float32, layers: {input: int8}}", "", 2),
        ("float32", "--set layers.fc1.tanh=w4a16", 2),
        ("float32", "--set layers.out=int8 --set layers.input=int8", 2),
        ("float32", "--set layers.fc1*=int8", 0),
        ("{dtype: float32, layers: {input: fp8, out: fp8}}", "", 0),
    ],
)
def test_where_a_recipe_may_stand(cli, net, block, options, status):
    net(f"precision: {block}")
    assert cli(f"analyze net.yaml {options}").status == status


def test_a_plan_may_name_a_recipe_for_its_storage(cli):
    plan = "precision:\n  dtype: float32\n  layers:\n    input: fp8\n"
    Path("plan.yaml").write_text(f"# From `nnprec plan`, for min_digits 2.\n{plan}")
    planned = cli("analyze net.yaml --precision plan.yaml --json").json
    plain = cli("analyze net.yaml --dtype float32 --set layers.input=bfloat16 --json").json
    assert planned["runs"][0]["output"]["digits"] == plain["runs"][0]["output"]["digits"]
    assert cli("analyze net.yaml --precision plan.yaml --set layers.input=int8").status == 2


def test_a_network_without_products_takes_no_recipe():
    with pytest.raises(nnprec.UserError, match="int8 narrows only products, and the model has"):
        nnprec.analyze(NO_PRODUCTS, dtype="int8")
    tried = {run.dtype for run in nnprec.compare(NO_PRODUCTS).runs}
    assert tried == {"float64", "float32", "float16", "bfloat16"}

"""Parameters by block and by kind."""

from nnprec.report.grouping import parameter_blocks, parameter_kinds

INNER = ["self_attn.q_proj.weight", "mlp.up_proj.weight", "input_layernorm.weight"]


def llama(blocks):
    inner = [f"model.layers.{i}.{name}" for i in range(blocks) for name in INNER]
    return ["model.embed_tokens.weight", *inner, "model.norm.weight"]


def named(groups, names):
    return {group.name: [names[index] for index in group.members] for group in groups}


def test_a_language_model_by_block_and_by_kind():
    names = llama(30)
    blocks, kinds = named(parameter_blocks(names), names), named(parameter_kinds(names), names)
    layers = [f"model.layers.{i}" for i in range(30)]
    assert [*blocks] == ["model.embed_tokens", *layers, "model.norm"]
    assert blocks["model.layers.1"] == [f"model.layers.1.{name}" for name in INNER]
    assert [*kinds] == ["model.embed_tokens.weight", *INNER, "model.norm.weight"]
    assert kinds[INNER[0]] == [f"{layer}.{INNER[0]}" for layer in layers]


def test_many_blocks_merge_and_lose_no_parameter():
    names = llama(30)
    blocks = parameter_blocks(names, 8)
    assert [block.name for block in blocks[:2]] == ["model.embed_tokens", "model.layers.0-3"]
    assert len(blocks) == 10
    assert [index for block in blocks for index in block.members] == [*range(len(names))]


def test_modules_that_are_blocks_themselves_keep_their_type_in_their_kind():
    layers = [f"{type}{i}" for i in (1, 2, 3) for type in ("dense", "norm")]
    names = ["scale", *(f"{layer}.{leaf}" for layer in layers for leaf in ("weight", "bias"))]
    assert [block.name for block in parameter_blocks(names)] == ["(top level)", *layers]
    kinds = ["scale", "dense*.weight", "dense*.bias", "norm*.weight", "norm*.bias"]
    assert [kind.name for kind in parameter_kinds(names)] == kinds


def test_a_kind_is_told_from_a_parameter_of_the_same_name():
    names = ["conv1.weight", *(f"layer1.{i}.conv1.weight" for i in range(3))]
    assert [kind.name for kind in parameter_kinds(names)] == ["conv1.weight", "*.conv1.weight"]

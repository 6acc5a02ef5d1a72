"""Positions are left out only if the model ignores them, whatever its mask's convention."""

import copy

import pytest
import torch
from torch import nn

import nnprec
from tests.frontends.torch.tiny_models import WORDS, built

LENGTH, WIDTH = 6, 8
# From where the real tokens are to the mask, and back.
CONVENTIONS = {
    "1 if real": (lambda real: real.long(), lambda mask: mask == 1),
    "True if real": (lambda real: real, lambda mask: mask),
    "True if padding": (lambda real: ~real, lambda mask: ~mask),
    "1.0 if padding": (lambda real: (~real).float(), lambda mask: mask < 0.5),
    "additive": (lambda real: ~real * -1e4, lambda mask: mask > -1),
}


def attend(x, sees):
    return x + (x @ x.mT / 4).masked_fill(~sees, -1e4).softmax(-1) @ x


def neighbours(x):
    return x.roll(1, 1) + x.roll(-1, 1)


CAUSAL = torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril()
IGNORING = {
    "attention": lambda x, real: attend(x, real.mT),
    "causal attention": lambda x, real: attend(x, real.mT & CAUSAL),
    "masked rows and columns": lambda x, real: attend(x, real & real.mT),
    "no mixing, zeroed": lambda x, real: x * real,
    "zeroed, and then mixed": lambda x, real: x + (x * real).mean(1, keepdim=True),
}
HEEDING = {
    "attention that has no mask": lambda x, real: attend(x, CAUSAL | True),
    "mixed, and then zeroed": lambda x, real: neighbours(x) * real,
    "mixed, with padding passed by": lambda x, real: x + neighbours(x) * real,
}


class Encoder(nn.Module):
    def __init__(self, mix, convention):
        super().__init__()
        self.fc, self.mix, self.real = nn.Linear(WIDTH, WIDTH), mix, CONVENTIONS[convention][1]

    def forward(self, x, attention_mask):
        return self.mix(self.fc(x), self.real(attention_mask)[..., None])


def case(mix, convention, side):
    torch.manual_seed(0)
    real = torch.arange(LENGTH) < torch.tensor([6, 1, 3, 4, 5])[:, None]
    real = real.flip(1) if side == "left" else real
    data = {"x": torch.randn(5, LENGTH, WIDTH), "attention_mask": CONVENTIONS[convention][0](real)}
    return Encoder(mix, convention).eval(), data, real


def output_of(module, data):
    return nnprec.check(module, data=data, dtype="bfloat16", min_digits=1).runs[0].output


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("convention", CONVENTIONS)
@pytest.mark.parametrize("mix", IGNORING)
def test_padding_that_is_ignored_is_left_out(mix, convention, side):
    module, data, real = case(IGNORING[mix], convention, side)
    assert output_of(module, data).left_out == {"padding": WIDTH * (~real).sum()}


@pytest.mark.parametrize("convention", ["1 if real", "True if padding"])
@pytest.mark.parametrize("mix", HEEDING)
def test_padding_that_reaches_real_positions_is_judged(mix, convention):
    module, data, _ = case(HEEDING[mix], convention, "right")
    assert output_of(module, data).left_out == {}


@pytest.mark.parametrize(
    ("convention", "side", "left_out"),
    [
        ("1 if real", "right", True),
        ("1 if real", "left", False),
        ("True if padding", "left", False),
    ],
)
def test_a_causal_model_that_does_not_read_its_mask(convention, side, left_out):
    module, data, _ = case(lambda x, _: attend(x, CAUSAL), convention, side)
    assert bool(output_of(module, data).left_out) == left_out


@torch.no_grad()
def test_the_real_tokens_are_judged_where_the_mask_is_true_for_padding():
    module, data, real = case(IGNORING["attention"], "True if padding", "right")
    data["x"][~real] *= 1000
    exact, narrow = (
        copy.deepcopy(module).to(dtype)(data["x"].to(dtype), ~real)[real].double()
        for dtype in (torch.float64, torch.bfloat16)
    )
    digits = -((narrow - exact).norm() / exact.norm()).log10().item()
    assert output_of(module, data).digits == pytest.approx(digits, abs=0.1)
    for spoilt, passes in ((real, False), (~real, True)):
        outputs = module(**data).masked_fill(spoilt[..., None], 7)
        assert nnprec.verify(module, data=data, dtype="float32", outputs=outputs).passed == passes


def test_a_decoder_s_padding_is_its_own():
    lengths = {"": [7, 4, 2], "decoder_": [3, 7, 5]}
    masks = {side: torch.arange(7) < torch.tensor(x)[:, None] for side, x in lengths.items()}
    data = {f"{side}attention_mask": mask.long() for side, mask in masks.items()}
    data |= {f"{side}input_ids": torch.arange(2, 9) * mask for side, mask in masks.items()}
    output = output_of(built("T5ForConditionalGeneration"), data)
    assert output.left_out == {"padding": 6 * len(WORDS)}

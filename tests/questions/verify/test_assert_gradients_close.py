"""`assert_gradients_close`, on what kernel authors pass to it."""

import copy
import random
import warnings
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from nnprec import UserError, assert_gradients_close
from tests.questions.verify.gradient_cases import (
    FAMILIES,
    NARROW_SUM,
    above_noise,
    kernel_of,
    problems,
)


def draw(*shape, dtype=torch.float16):
    random = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=random).to(dtype)


def custom(forward, backward):
    """`backward` gets the upstream gradients just as autograd gives them, and then the inputs."""

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            ctx.inputs = inputs
            return forward(*inputs)

        @staticmethod
        def backward(ctx, *upstream):
            return backward(*upstream, *ctx.inputs)

    return Kernel.apply


def product(a, b):
    return a * b


def message(*arguments, **options):
    with pytest.raises(AssertionError) as raised:
        assert_gradients_close(*arguments, **options)
    return str(raised.value)


@pytest.mark.parametrize("family", FAMILIES)
def test_right_kernels_pass_and_wrong_ones_fail(family):
    """A sample of what the benchmark runs."""
    chooser = random.Random(family)
    dtype = chooser.choice(["float16", "bfloat16", "float32"])
    case = chooser.choice(problems(family, dtype, seed=0))
    for name in chooser.sample([*case.right], 2):
        assert_gradients_close(case.right[name], case.function, *case.inputs)
    wrong = chooser.choice([*above_noise(case).values()])
    assert ".grad is not the gradient of" in message(wrong, case.function, *case.inputs)


@pytest.mark.parametrize(
    ("family", "form", "style"),
    [
        ("attention", 0, "unfused"),
        ("causal attention", 1, "scaled first"),
        ("RMS norm", 0, "saved output"),
        ("RMS norm", 0, "rounded product"),
        ("softmax", 1, "in blocks"),
    ],
)
def test_a_kernel_may_have_another_formula_than_autograd(family, form, style):
    case = problems(family, "bfloat16", seed=0)[form]
    assert_gradients_close(case.right[style], case.function, *case.inputs)


def test_flash_attention_passes_for_a_function_in_float32_though_its_rows_are_saturated():
    case = problems("causal attention", "bfloat16", seed=0)[2]
    assert_gradients_close(case.right["in blocks"], case.function, *(3 * x for x in case.inputs))


def test_attention_may_store_its_scores_where_pytorch_has_no_fused_kernel():
    def unfused(q, k, v):
        return (q @ k.mT * 32**-0.5).softmax(-1) @ v

    assert_gradients_close(unfused, functional.scaled_dot_product_attention, *draw(3, 2, 64, 32))
    assert not torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()


def test_a_float32_tensor_may_come_from_16_bit_steps_only_if_the_function_has_them():
    def narrow(x, weight):
        return (x @ weight.to(x.dtype)).float().square().mean()

    def wide(x, weight):
        return (x.float() @ weight).square().mean()

    inputs = draw(16, 8), draw(8, 4, dtype=torch.float32)
    assert_gradients_close(narrow, narrow, *inputs)
    assert_gradients_close(wide, narrow, *inputs)
    assert "weight.grad" in message(narrow, wide, *inputs)
    assert message(lambda x: x.exp().float(), torch.exp, inputs[0]).startswith("result")


def test_a_lookup_may_add_its_rows_one_by_one():
    (case,) = problems("embedding", "float32", seed=0)
    assert_gradients_close(case.right["atomically"], case.function, *case.inputs)


@pytest.mark.parametrize("family", ["layer norm", "embedding"])
def test_the_cpus_16_bit_sums_excuse_only_a_kernel_that_runs_them(family):
    case = problems(family, "bfloat16", seed=0)[0]
    assert_gradients_close(case.function, case.function, *case.inputs)
    narrow = case.wrong[NARROW_SUM, "dw is added in 16 bits"]
    assert "digits" in message(narrow, case.function, *case.inputs)


def test_a_state_that_the_function_keeps_in_float32_must_stay_so():
    (case,) = problems("recurrence", "bfloat16", seed=0)
    assert "x.grad" in message(case.wrong[NARROW_SUM, "narrow state"], case.function, *case.inputs)


def test_the_message_names_the_gradient_the_place_and_the_size():
    def backward(dy, a, b):
        db = dy * a
        db[2, 5] *= 1.25
        return dy * b, db

    first, digits, *_, place = message(custom(product, backward), product, *draw(2, 4, 8)).split(
        "\n"
    )
    assert first == "b.grad is not the gradient of product with float16 rounding."
    assert "where a correct kernel keeps about 3." in digits
    assert place.startswith("The worst place is b.grad[2, 5]: ")
    actual, exact = (float(x.split()[0]) for x in place.split(": ")[1].split(", where "))
    assert actual / exact == pytest.approx(1.25, abs=0.01)


def test_a_wrong_result_fails_though_its_gradient_is_right():
    text = message(lambda x: x.sin() + 0.1, torch.sin, draw(4, 8))
    assert text.startswith("result is not sin") and ".grad" not in text
    assert "shape [8, 4]" in message(lambda x: x.sin().T, torch.sin, draw(4, 8))


def test_only_inputs_that_require_a_gradient_need_one_unless_none_does():
    kernel, (a, b) = custom(product, lambda dy, a, b: (dy * b, None)), draw(2, 4, 8)
    text = message(kernel, product, a, b)
    assert text.startswith("b.grad") and "gives None" in text
    assert_gradients_close(kernel, product, a.requires_grad_(), b)
    assert "gives None" in message(kernel, product, a, b.requires_grad_())


def test_an_input_that_the_function_ignores_has_no_gradient():
    def first(a, b):
        return a * 3

    for db in (None, torch.zeros(4, 8)):
        kernel = custom(first, lambda dy, a, b, db=db: (dy * 3, db))
        assert_gradients_close(kernel, first, *draw(2, 4, 8))
    assert "b.grad" in message(custom(first, lambda dy, a, b: (dy * 3, dy)), first, *draw(2, 4, 8))


def test_a_kernel_that_autograd_does_not_see_fails():
    assert "gives None" in message(lambda x: x.detach().exp(), torch.exp, draw(4, 8))


def test_integers_masks_numbers_and_containers_are_passed_on():
    def function(pair, rows, keep, scale, mode):
        assert mode == "sum"
        return (pair["a"] * pair["b"][0])[rows].masked_fill(~keep, 0) * scale

    a, b = draw(2, 4, 8)
    inputs = {"a": a, "b": [b]}, torch.tensor([3, 0, 3]), draw(3, 8) > 0, 0.5, "sum"
    assert_gradients_close(function, function, *inputs)

    def kernel(pair, *others):
        return function({**pair, "b": [pair["b"][0].detach()]}, *others)

    assert message(kernel, function, *inputs).startswith("pair['b'][0].grad is not")


def test_each_of_several_results_gets_an_upstream_gradient():
    def function(x):
        return x.sin(), x.argmax(1), x * 3

    right = custom(function, lambda first, _, last, x: first * x.cos() + 3 * last)
    assert_gradients_close(right, function, draw(4, 8))
    for backward in (lambda dy, _, __, x: dy * x.cos(), lambda dy, _, __, x: dy * (x.cos() + 3)):
        assert "x.grad" in message(custom(function, backward), function, draw(4, 8))


def test_a_result_that_the_kernel_does_not_differentiate_is_judged_by_value():
    def function(x):
        return x.softmax(1), x.logsumexp(1)

    x = draw(4, 8)
    assert_gradients_close(lambda x: (x.softmax(1), x.logsumexp(1).detach()), function, x)
    assert "result[1]" in message(lambda x: (x.softmax(1), x.amax(1).detach()), function, x)


def test_the_upstream_gradient_is_not_the_users_own_seeded_input():
    torch.manual_seed(0)
    swapped = custom(torch.square, lambda dy, x: 2 * x * x)
    assert "inputs[0].grad" in message(swapped, torch.square, torch.randn(4, 8))


@pytest.mark.parametrize("shape", [(4, 8), (32,)])
def test_a_kernel_must_follow_the_strides_of_its_upstream_gradient(shape):
    def by_pointer(dy, x):
        return dy.as_strided(x.shape, x.stride()) * x.cos()

    assert "not contiguous" in message(custom(torch.sin, by_pointer), torch.sin, draw(*shape))
    careful = custom(torch.sin, lambda dy, x: by_pointer(dy.contiguous(), x))
    assert_gradients_close(careful, torch.sin, draw(*shape))


def test_a_backward_pass_that_raises_fails_with_its_own_error():
    viewing = custom(torch.neg, lambda dy, x: -dy.view(-1).view_as(x))
    assert "not contiguous" in message(viewing, torch.neg, draw(4, 8))
    with pytest.raises(AssertionError, match=r"got \[8, 4\] but expected shape") as raised:
        assert_gradients_close(custom(torch.neg, lambda dy, x: -dy.T), torch.neg, draw(4, 8))
    assert isinstance(raised.value.__cause__, RuntimeError)


def test_a_gradient_of_a_narrower_type_fails():
    kernel = custom(torch.sin, lambda dy, x: (dy * x.cos()).bfloat16())
    assert "fit bfloat16" in message(kernel, torch.sin, draw(4, 8, dtype=torch.float32))
    assert_gradients_close(kernel, torch.sin, draw(4, 8, dtype=torch.float32), dtype="bfloat16")


def test_the_kernel_gets_inputs_with_the_users_strides():
    seen, x = [], draw(4, 16)[:, 2::2]
    assert_gradients_close(lambda x: seen.append(x.stride()) or x.sin(), torch.sin, x)
    assert set(seen) == {x.stride()}


@pytest.mark.parametrize("block", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_the_users_tensors_and_generators_are_left_as_they_were(block):
    def kernel(x, scale):
        torch.rand(1), np.random.rand(), random.random()
        return x.mul_(scale.mul_(2))

    def state():
        generators = torch.get_rng_state().tolist(), np.random.get_state()[2], random.getstate()
        return generators, [(z.tolist(), z.requires_grad) for z in (x, scale, x.grad)]

    x = draw(4, 8).requires_grad_()
    x.grad = torch.ones_like(x)
    with block():
        scale = draw(8)
        before = state()
        assert_gradients_close(kernel, lambda x, scale: x.mul_(2 * scale), x, scale)
        assert "x.grad" in message(
            lambda x, y: kernel(x, y).detach(), lambda x, y: 2 * x * y, x, scale
        )
    assert state() == before and scale.grad is None


class Fused(nn.Module):
    def __init__(self, original, factor=1):
        super().__init__()
        self.w, self.b = map(copy.deepcopy, (original.weight, original.bias))
        self.kernel = kernel_of(
            functional.linear, lambda r, dy, y, x, w, b: (dy @ w, dy.T @ x, factor * dy.sum(0))
        )

    def forward(self, x):
        return self.kernel(x, self.w, self.b)


def test_a_modules_parameters_are_judged_however_the_two_sides_hold_them():
    torch.manual_seed(0)
    x, plain = draw(6, 8), nn.Linear(8, 4).half()
    right, wrong = Fused(plain), Fused(plain, 1.05)
    assert_gradients_close(right, plain, x)
    assert message(wrong, plain, x).startswith("b.grad is not the gradient of Linear")
    assert_gradients_close(right, lambda x: functional.linear(x, right.w, right.b), x)
    assert "b.grad" in message(wrong.forward, lambda x: x @ wrong.w.T + wrong.b, x)
    assert "bias.grad" in message(lambda x: wrong.kernel(x, plain.weight, plain.bias), plain, x)
    wrong.b.requires_grad_(False)
    assert_gradients_close(wrong, plain, x)
    assert all(p.grad is None for module in (plain, right, wrong) for p in module.parameters())


def test_parameters_behind_a_partial_are_judged_and_those_in_a_closure_get_a_warning():
    torch.manual_seed(0)
    x, plain = draw(6, 8), nn.Linear(8, 4).half()
    wrong = Fused(plain, 1.05)
    with warnings.catch_warnings(action="error"):
        assert "b.grad" in message(partial(wrong), partial(plain.forward), x)
    with pytest.warns(UserWarning, match=r"shapes \[4\], \[4, 8\]. Their gradients are not"):
        assert_gradients_close(lambda x: wrong(x), lambda x: plain(x), x)


def test_a_kernel_that_writes_to_its_parameters_leaves_them_as_they_were():
    def updating(dy, x, weight):
        module.weight.grad += 1
        weight.data -= 1
        return dy @ before, dy.T @ x

    module = nn.Linear(8, 4, bias=False).half()
    before = module.weight.detach().clone()
    gradient = module.weight.grad = torch.zeros_like(before)
    kernel = custom(functional.linear, updating)
    assert_gradients_close(lambda x: kernel(x, module.weight), module, draw(6, 8))
    assert module.weight.equal(before) and module.weight.grad is gradient and not gradient.any()


def test_a_slope_that_rounds_to_0_is_not_excused_as_terms_that_cancel():
    with warnings.catch_warnings(action="error"):
        assert "cannot be told" in message(torch.sigmoid, torch.sigmoid, draw(8) / 10 + 12)


def test_modules_with_different_weights_are_told_so():
    torch.manual_seed(0)
    x, plain = draw(6, 8), nn.Linear(8, 4)
    assert "different values for 'weight'" in message(nn.Linear(8, 4).half(), plain, x)
    assert "different" not in message(Fused(plain, 1.05).half(), plain, x)
    assert_gradients_close(Fused(plain).half(), plain, x)


def test_a_module_stays_in_its_mode_and_a_gradient_may_be_zero():
    """The bias before a batch norm has none in training, so any kernel gives only noise for it."""
    torch.manual_seed(0)
    x, plain = draw(32, 8), nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4)).half()
    before = copy.deepcopy(plain.state_dict())
    assert_gradients_close(plain, plain, x)
    torch.testing.assert_close(plain.state_dict(), before, rtol=0, atol=0)
    assert plain.training and "result" in message(copy.deepcopy(plain).eval(), plain, x)
    wrong = copy.deepcopy(plain)
    wrong[0].bias.register_hook(lambda gradient: gradient + 0.1)
    assert message(wrong, plain, x).startswith("0.bias.grad")


def test_a_gradient_that_the_dtype_cannot_hold_does_not_pass():
    def function(x):
        return (x * 1e-5) * 1e-5 + 1

    assert_gradients_close(function, function, draw(4, 8, dtype=torch.float32))
    assert "cannot be told" in message(function, function, draw(4, 8), dtype="float16")


def test_a_table_with_integer_inputs_may_have_a_sparse_gradient():
    table = nn.Embedding(8, 4, sparse=True)
    assert_gradients_close(table, lambda ids: table.weight[ids], torch.tensor([1, 5, 1]))


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ((draw(4), torch.sin, draw(4)), "kernel: expected a function"),
        ((torch.autograd.Function, torch.sin, draw(4)), "MyProduct.apply"),
        ((torch.sin, None, draw(4)), "function: expected a function"),
        ((lambda x: None, torch.sin, draw(4)), "kernel: it gives None"),
        ((torch.neg, torch.neg, torch.arange(4)), "nothing has a gradient"),
        ((torch.argmax, torch.argmax, draw(4)), "no floating-point tensor"),
        ((nn.Linear(4, 2), nn.Linear(4, 3), torch.ones(4)), "do not match the kernel's"),
        ((functional.dropout, functional.dropout, draw(4)), "random"),
    ],
)
def test_a_request_that_cannot_be_judged_is_refused(arguments, said):
    with pytest.raises(UserError, match=said):
        assert_gradients_close(*arguments)

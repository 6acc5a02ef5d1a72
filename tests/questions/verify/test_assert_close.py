"""`assert_close`, on kernels that are right and on kernels that are wrong."""

import re

import numpy as np
import pytest
import torch
from torch.nn import functional

from nnprec import UserError, assert_close
from tests.questions.verify.kernel_cases import DTYPES, ELEMENTWISE, KERNELS, above_noise, problem


@pytest.fixture
def pair():
    return torch.randn(2, 48, 48, generator=torch.Generator().manual_seed(0)).half()


@pytest.mark.parametrize(("length", "dtype"), [*zip((4096, 256, 16), DTYPES, strict=True)])
@pytest.mark.parametrize("kernel", KERNELS)
def test_right_kernels_pass_and_wrong_ones_fail(kernel, length, dtype):
    case = problem(kernel, length, dtype, seed=0)
    for y in case.right.values():
        assert_close(y, case.function, *case.inputs)
    wrong = above_noise(case)
    assert len(wrong) >= 3
    for y in wrong.values():
        with pytest.raises(AssertionError, match="where a correct kernel keeps"):
            assert_close(y, case.function, *case.inputs)


@pytest.mark.parametrize("kernel", ELEMENTWISE)
def test_each_value_is_held_to_the_error_at_its_own_place(kernel):
    case = problem(kernel, 32, DTYPES[-1 - len(kernel) % 4 % 3], seed=1)
    for y in case.right.values():
        assert_close(y, case.function, *case.inputs)
    wrong = above_noise(case)
    assert len(wrong) >= 4
    for name in wrong.keys() - {"A result 1% too large", "One wrong value"}:
        with pytest.raises(AssertionError, match="worst place"):
            assert_close(wrong[name], case.function, *case.inputs)


def test_an_exact_step_may_not_be_off_by_one_place(pair):
    x = pair[0].bfloat16()
    for function in (torch.t, torch.relu, torch.abs, lambda x: x * (x > 0), lambda x: x.amax(1)):
        y = function(x).contiguous()
        assert_close(y, function, x)
        y.view(-1).view(torch.int16)[y.argmax()] += 1
        with pytest.raises(AssertionError, match="where a correct implementation is exact"):
            assert_close(y, function, x)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_three_terms_may_be_added_in_any_order(dtype):
    a, b, c = torch.randn(3, 100, 100, generator=torch.Generator().manual_seed(0)).to(dtype)
    for y in (a + (b + c), (a + c) + b):
        assert_close(y, lambda a, b, c: a + b + c, a, b, c)


@pytest.mark.parametrize(
    ("function", "mean", "std"),
    [
        (lambda x: x - 273.15, 280, 3),
        (lambda x: x.abs() ** 2.3, 0, 9),
        (lambda x: x % 6.283185, 0, 100),
        (functional.instance_norm, 30, 1),
        (lambda x: x.prod(-1), 1, 0.02),
    ],
)
def test_the_cpus_own_kernels_pass_with_no_device_named(function, mean, std):
    x = (torch.randn(2, 8, 256, generator=torch.Generator().manual_seed(0)) * std + mean).half()
    assert_close(function(x), function, x)
    with pytest.raises(AssertionError):
        assert_close(function(x) * 1.5, function, x)


def test_a_norm_may_store_its_mean_and_round_before_its_bias(pair):
    x, weight, bias = pair[0].bfloat16() + 0.25, *pair[1, :2].bfloat16()
    centred = x.float() - x.mean(1, keepdim=True)
    unit = (centred / (centred.square().mean(1, keepdim=True) + 1e-5).sqrt()).bfloat16()
    assert_close(unit * weight + bias, functional.layer_norm, x, (48,), weight, bias)


def unfused_attentions(q, k, v, mask):
    scale = q.shape[-1] ** -0.5
    for scores in (
        q @ k.mT * scale,
        (q.float() @ k.float().mT * scale).to(q),
        (q * scale) @ k.mT,
        q @ (k.mT * scale),
        (q * scale**0.5) @ (k.mT * scale**0.5),
    ):
        yield (scores + mask).softmax(-1) @ v


def attention_inputs(dtype, size):
    random = torch.Generator().manual_seed(0)
    q, k, v, mask = (torch.randn(1, 2, 48, 48, generator=random) for _ in range(4))
    mask = mask.masked_fill(mask < -1, -torch.inf)
    return [x.to(dtype) for x in (q * size, k, v, mask)]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_attention_may_store_its_scores_and_that_excuses_no_other_error(dtype):
    inputs, function = attention_inputs(dtype, 3), functional.scaled_dot_product_attention
    exact = function(*(x.double() for x in inputs))
    for y in unfused_attentions(*inputs):
        assert_close(y, function, *inputs)
        with pytest.raises(AssertionError):  # errors of the same sizes, with the other sign
            assert_close((2 * exact - y).to(dtype), function, *inputs)


def test_attention_may_not_store_scores_so_large_that_it_costs_a_digit():
    inputs = attention_inputs(torch.bfloat16, 40)
    for y in unfused_attentions(*inputs):
        with pytest.raises(AssertionError):
            assert_close(y, functional.scaled_dot_product_attention, *inputs)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_sound_rows_do_not_hide_one_whose_stored_scores_are_too_large(dtype):
    random = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(1, 8, n, 48, generator=random).to(dtype) for n in (128, 64, 64))
    k[..., 0], q[..., 0] = 8, 0
    q[0, 0, 5, 0] = 100  # all the scores of this query are near 115
    function = functional.scaled_dot_product_attention
    assert_close(function(q.float(), k.float(), v.float()).to(dtype), function, q, k, v)
    scores = (q.float() @ k.float().mT * 48**-0.5).to(dtype)
    with pytest.raises(AssertionError, match=r"\(0, 0, 5, |\[0, 0, 5, "):
        assert_close((scores.float().softmax(-1) @ v.float()).to(dtype), function, q, k, v)


def test_a_product_may_not_be_multiplied_out_and_rounded_where_its_terms_cancel(pair):
    a, u = pair
    v = -u * 1.01

    def function(a, u, v):
        return a * (u + v)

    assert_close((a.float() * u + a.float() * v).half(), function, a, u, v)
    assert_close(a * u + a * u.sign(), function, a, u, u.sign())
    assert_close(a * u + a * v, lambda a, u, v: a * u + a * v, a, u, v)
    with pytest.raises(AssertionError):
        assert_close(a * u + a * v, function, a, u, v)


def test_a_total_that_the_cpu_stores_excuses_no_16_bit_accumulator():
    x = torch.randn(128, 16, generator=torch.Generator().manual_seed(0)).bfloat16()
    shifted = x.float() - x.amax(0)
    wrong = shifted - sum(shifted.exp().bfloat16()).float().log()
    with pytest.raises(AssertionError):
        assert_close(wrong.T.bfloat16(), lambda x: x.log_softmax(-1), x.T.contiguous())


@pytest.mark.parametrize("device", [None, "cuda"])
def test_a_log_softmax_may_store_its_finished_sum_on_any_device(device):
    x = 8 * torch.randn(16, 8, generator=torch.Generator().manual_seed(0)).bfloat16()
    shifted = x.float() - x.amax(1, keepdim=True)
    y = shifted - shifted.exp().sum(1, keepdim=True).bfloat16().float().log()
    assert_close(y.bfloat16(), lambda x: x.log_softmax(-1), x, device=device)


def test_the_cpus_own_loss_passes_where_both_devices_simulate_the_same_number():
    for seed in (8, 10):
        random = torch.Generator().manual_seed(seed)
        x = (torch.randn(256, 10, generator=random) * 3).half()
        labels = torch.randint(10, (256,), generator=random)
        assert_close(functional.cross_entropy(x, labels), functional.cross_entropy, x, labels)


def test_a_named_device_is_not_excused_by_the_cpus_kernels(pair):
    x = pair[0].bfloat16() + 280
    assert_close(x - 273.15, torch.sub, x, 273.15)
    with pytest.raises(AssertionError):
        assert_close(x - 273.15, torch.sub, x, 273.15, device="cuda")


def test_running_totals_in_16_bits_pass_only_as_cudas(pair):
    x = pair[0].abs()
    totals = x.clone()
    for row in range(1, len(x)):
        totals[row] += totals[row - 1]
    assert_close(x.cumsum(0), torch.cumsum, x, 0)
    assert_close(totals, torch.cumsum, x, 0, device="cuda")
    with pytest.raises(AssertionError):
        assert_close(totals, torch.cumsum, x, 0)


def test_a_kernel_that_the_dtype_ruins_cannot_pass(pair):
    x = pair[0] / 100 + 1

    def function(x):
        return (x + 2048) - 2048 - 0.9

    for y in (function(x), torch.full_like(x, 0.5)):
        with pytest.raises(AssertionError):
            assert_close(y, function, x)


def test_a_value_that_saturates_excuses_no_other(pair):
    x = pair[0].float().abs() * 50
    x[0, 0] = 7e4
    y = x.clamp(max=65504).half()
    assert_close(y, torch.abs, x, set="overflow=saturate")
    y[3, 3] *= 1.01
    with pytest.raises(AssertionError, match=r"actual\[3, 3\]"):
        assert_close(y, torch.abs, x, set="overflow=saturate")


def test_the_message_has_the_digits_and_the_worst_place(pair):
    a, b = pair
    exact, c = a.double() @ b.double(), a @ b
    rounding = -np.log10(float((c - exact).norm() / exact.norm()))
    c[3, 7] += 0.5
    with pytest.raises(AssertionError) as caught:
        assert_close(c, torch.matmul, a, b)
    pattern = r"keeps (\S+) digits.* about (\S+),.*actual\[3, 7\]: (\S+), where (\S+) is exact"
    figures = map(float, re.search(pattern, str(caught.value), re.DOTALL).groups())
    kept = -np.log10(float((c - exact).norm() / exact.norm()))
    assert [*figures] == pytest.approx(
        [kept, rounding, c[3, 7].item(), exact[3, 7].item()], abs=0.006
    )
    assert [x.name for x in caught.traceback.filter(caught)] == [caught.traceback[0].name]


def test_a_small_probability_is_held_to_its_own_size(pair):
    p = pair[0].softmax(-1)
    row, column = divmod(int(p.flatten().argsort()[500]), 48)
    p[row, column] *= 1.01
    with pytest.raises(AssertionError, match=rf"actual\[{row}, {column}\]"):
        assert_close(p, torch.softmax, pair[0], -1)


def test_shapes_and_nans(pair):
    a, b = pair
    c = a @ b
    for actual, message in (
        (c[None], r"shape \[1, 48, 48\], where matmul gives \[48, 48\]"),
        ((c, c), "2 tensor"),
        (c.index_fill(0, torch.tensor(5), torch.nan), r"NaN.*\n.*actual\[5, 0\]: nan"),
    ):
        with pytest.raises(AssertionError, match=message):
            assert_close(actual, torch.matmul, a, b)
    with pytest.raises(AssertionError, match="exact result is itself not finite"):
        assert_close(a.sqrt(), torch.sqrt, a)
    assert_close(a[:0] @ b, torch.matmul, a[:0], b)


def test_a_wide_result_of_narrow_inputs_must_have_been_computed_wide(pair):
    a, b = pair
    assert_close(a.float() @ b.float(), torch.matmul, a, b)
    with pytest.raises(AssertionError, match="All its values fit float16"):
        assert_close((a @ b).float(), torch.matmul, a, b)
    assert_close((a @ b).float(), torch.matmul, a, b, dtype=torch.float16)


def test_a_narrow_result_of_wide_inputs_may_have_rounded_them(pair):
    a, b = pair.float() * 1.001
    for c in (a.half() @ b.half(), (a @ b).half()):
        assert_close(c, torch.matmul, a, b)
    assert_close((a @ b).half(), torch.matmul, a, b, dtype="float32")
    for scale in (1e6, 1e-9):  # float16 cannot hold such inputs
        assert_close((a @ b).half(), torch.matmul, a * scale, b / scale)
        with pytest.raises(AssertionError):
            assert_close((a @ b * 1.01).half(), torch.matmul, a * scale, b / scale)


def test_any_arguments_and_results(pair):
    a, b = pair
    mask, rows = torch.where(b > 1, -torch.inf, 0).half(), torch.tensor([5, 0, 5])
    for function, *inputs in (
        (lambda x, scale, mask: (x * scale + mask).softmax(-1), a, 0.5, mask),
        (lambda x, keep: torch.where(keep, x, -torch.inf), a, b > 0),
        (functional.embedding, rows, a),
        (torch.cat, [a, b], 1),
        (torch.max, a, 1),
        (torch.dot, a[0], b[0]),
        (torch.mul, a, b[0, 0]),
        (lambda x: {"y": x.softmax(1), "sum": x.float().logsumexp(1)}, a),
        (torch.matmul, a.double(), b.double()),
    ):
        assert_close(function(*inputs), function, *inputs)
    assert_close((a @ b).numpy(), torch.matmul, a.numpy(), b.numpy())
    assert_close(a.float() @ b.float(), lambda x, y: x.double() @ y.double(), a, b)
    values, indices = a.max(1)
    with pytest.raises(AssertionError, match=r"actual\[1\] is not max"):
        assert_close((values, indices.roll(1)), torch.max, a, 1)


def test_a_module_and_other_recipes(pair):
    torch.manual_seed(0)
    module, x = torch.nn.Sequential(torch.nn.Linear(48, 8), torch.nn.Dropout()), pair[0].float()
    with torch.autocast("cpu", torch.bfloat16):
        y = module[0](x)
    assert_close(y, module, x)
    assert_close(y, module, x, dtype="autocast-bfloat16", device="cpu")
    with pytest.raises(AssertionError):
        assert_close(y.float(), module, x, dtype="tf32")
    assert module.training and module[0].weight.dtype == torch.float32


def test_unusable_requests(pair):
    a, b = pair
    for arguments, options, message in (
        ((a, b), {}, "expected a function"),
        ((None, torch.exp, a), {}, "expected a tensor"),
        ((a.long(), torch.exp, a), {}, "no floating-point tensor"),
        ((a, torch.exp), {}, "at least one tensor"),
        ((a, torch.matmul, a, b[1:]), {}, "cannot be traced"),
        ((a, torch.exp, a), {"dtype": "flaot16"}, "unknown format"),
        ((a, torch.exp, a), {"dtype": "float16,float32"}, "one dtype"),
        ((a, torch.exp, a), {"device": "abacus"}, "abacus"),
    ):
        with pytest.raises(UserError, match=message):
            assert_close(*arguments, **options)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_a_mask_of_the_lowest_value_is_that_of_the_kernels_own_type(pair, dtype):
    x, mask = pair[0].to(dtype), pair[1] > 0
    for function in (
        lambda x, mask: x.masked_fill(mask, torch.finfo(x.dtype).min),
        lambda x, mask: torch.where(mask, torch.finfo(dtype).max, x * 3),
        lambda x, mask: x + mask.to(x.dtype) * torch.finfo(x.dtype).min,
    ):
        y = function(x, mask)
        assert_close(y, function, x, mask)
        for wrong in (torch.where(mask, y, y * 1.1), torch.where(mask, y / 2, y)):
            with pytest.raises(AssertionError, match="worst place"):
                assert_close(wrong, function, x, mask)


@pytest.mark.parametrize("keys", [{"compute": "e8m18"}, "compute=tf32", ["compute=e8m18"]], ids=str)
def test_approximate_functions_pass_once_they_are_declared(pair, keys):
    x = 5 * pair[0].float() * pair[1].float().abs().clamp(max=1)
    for y, function in (
        (torch.exp2(x * 1.442695041), torch.exp),
        (2 * (2 * x).sigmoid() - 1, torch.tanh),
    ):
        with pytest.raises(AssertionError):
            assert_close(y, function, x)
        assert_close(y, function, x, set=keys)
        with pytest.raises(AssertionError):
            assert_close(y * 1.01, function, x, set=keys)


def test_set_takes_any_precision_key(pair):
    a, b = pair
    c = torch.zeros_like(a)
    for term in range(48):
        c += a[:, term, None] * b[term]
    with pytest.raises(AssertionError):
        assert_close(c, torch.matmul, a, b)
    assert_close(c, torch.matmul, a, b, set="accumulate=float16", order="sequential")
    with pytest.raises(UserError, match="acumulate"):
        assert_close(c, torch.matmul, a, b, set={"acumulate": "float16"})

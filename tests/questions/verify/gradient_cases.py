"""Right and wrong backward kernels, in plain PyTorch. They share no code with ours.

Each computes in float32, or in float64 if its tensors do, and gets `r`, which rounds to their type.
Its keywords choose another style or plant a mistake. Every forward pass is right.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch.nn import functional

DTYPES = ("float32", "float16", "bfloat16")
EPS = 1e-5

# The kinds of mistake. In float32 and float64, a narrow sum or value is no mistake.
TERM, SCALE, TAIL = "A term dropped", "A wrong scale or constant", "A tail missed"
MASK, INDEX, EPSILON = "A wrong mask", "A wrong index", "A wrong epsilon"
STALE, APPROXIMATION = "A stale or wrong saved value", "A wrong approximation"
NARROW_SUM, NARROW_VALUE = "A 16-bit accumulator", "A 16-bit statistic or step"
NARROW = NARROW_SUM, NARROW_VALUE


@dataclass
class Problem:
    function: Callable
    inputs: tuple
    right: dict  # kernels, by name
    wrong: dict  # by kind and name


def kernel_of(function, backward):
    """`backward` gets `r`, the upstream gradient, the stored result and the inputs."""

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            dtype = next(x.dtype for x in inputs if x.is_floating_point())
            y = function(*map(widened, inputs)).to(dtype)
            ctx.save_for_backward(y, *inputs)
            return y

        @staticmethod
        def backward(ctx, dy):
            tensors = map(widened, (dy.contiguous(), *ctx.saved_tensors))
            gradients = backward(lambda x: widened(x.to(dy.dtype)), *tensors)
            return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))

    return Kernel.apply


def widened(x):
    return x.float() if x.is_floating_point() and x.itemsize < 4 else x


def in_float32(function):
    """As many tests write their reference."""
    return lambda *inputs: function(*map(widened, inputs)).to(inputs[0].dtype)


# Ways to add along the first axis


def same(x):
    return x


def tiles(length):
    size = max(length // 24, 2)
    return [slice(start, start + size) for start in range(0, length, size)]


def running(terms, store=same):
    total = 0.0
    for term in terms:
        total = store(total + term)
    return total


def at_once(r, x):
    return x.sum(0)


def in_sequence(r, x):
    return running(x)


def in_blocks(r, x):
    return running(x[tile].sum(0) for tile in tiles(len(x)))


def atomically(r, x):
    return running(x[torch.randperm(len(x), generator=torch.Generator().manual_seed(1))])


def narrowly(r, x):
    return running(x, r)


def narrow_blocks(r, x):
    return running((x[tile].sum(0) for tile in tiles(len(x))), r)


def but_one(r, x):
    return x[:-1].sum(0)


def but_a_tile(r, x):
    return x[: tiles(len(x))[-1].start].sum(0)


def along_rows(total, r, x):
    return total(r, x.movedim(-1, 0))[..., None]


def product(total, r, a, b):
    """a @ b, with `total` to add its terms."""
    if total is at_once:
        return a @ b
    return total(r, a.movedim(-1, 0)[..., None] * b.movedim(-2, 0)[..., None, :])


def without_last(x):
    return torch.cat([x[..., :-1], torch.zeros_like(x[..., -1:])], -1)


ORDERS = {"in sequence": in_sequence, "in blocks": in_blocks, "atomically": atomically}


def in_every_order(*keywords):
    return {name: dict.fromkeys(keywords, total) for name, total in ORDERS.items()}


def wrong_sums(keyword, what):
    return {
        (TAIL, f"{what} misses a term"): {keyword: but_one},
        (TAIL, f"{what} misses a tile"): {keyword: but_a_tile},
        (NARROW_SUM, f"{what} is added in 16 bits"): {keyword: narrowly},
        (NARROW_SUM, f"{what} has 16-bit atomics"): {keyword: narrow_blocks},
    }


# Norms


def norm_backward(
    layout, centred, r, dy, y, x, weight, bias=None, *, rows=at_once, columns=at_once, how=""
):
    """`layout` gives the shape in which each row is normalised, and the weights' axis."""
    (grouped, ungrouped), axis = layout
    along = [-1 if i == axis % x.ndim else 1 for i in range(x.ndim)]
    weight, h = weight.view(along), grouped(x)
    count = h.shape[-1] - (how == "n - 1")
    mean = h.mean(-1, keepdim=True) * centred
    eps = {"no eps": 0, "ten times eps": 10 * EPS}.get(how, EPS)
    scale = ((h - mean).square().mean(-1, keepdim=True) + eps).rsqrt()
    if how == "stale scale":
        scale = scale.roll(1, 0)
    if how == "stale mean":
        mean = mean.roll(1, 0)
    if how == "narrow statistics":
        mean, scale = r(mean), r(scale)
    unit = (h - mean) * scale
    if how == "saved output":
        unit = grouped((y - (bias.view(along) if centred else 0)) / weight)
    if how == "saved unit":
        unit = r(unit)
    if how == "output for unit":
        unit = grouped(y)
    g = grouped(dy if how == "no weight" else dy * weight)
    g = r(g) if how == "rounded product" else g
    shift = along_rows(rows, r, g) / count * (centred and how != "no mean term")
    slope = along_rows(rows, r, g * unit) / count * (how != "no variance term")
    dx = (g - shift - unit * slope) * scale
    if how == "expanded":  # as a * g + b * x + c
        dx = scale * g - scale * scale * slope * h + (scale * scale * slope * mean - scale * shift)
    sums = (z.movedim(axis, -1).flatten(0, -2) for z in (dy * ungrouped(unit), dy))
    return ungrouped(dx), *[columns(r, z) for z in sums][: 1 + centred]


def norm(kind, draw, small):
    centred = kind != "RMS"
    if kind in ("layer", "RMS"):
        shape, axis = (5, 7) if small else (150, 200), -1
        views = same, same
    else:
        shape, axis = (2, 4, 3) if small else (6, 8, 50), 1
        views = (lambda x: x.reshape(2 * shape[0], -1)), (lambda x: x.reshape(shape))
    if kind == "batch":
        views = (
            lambda x: x.transpose(0, 1).flatten(1),
            lambda x: x.view(shape[1], shape[0], -1).transpose(0, 1),
        )
    width = shape[axis]
    x, weight, bias = 0.02 * draw(*shape) + 0.005, 1 + 0.2 * draw(width), 0.2 * draw(width)

    def layer_in_steps(x, weight, bias):
        h = widened(x)
        h = h - h.mean(-1, keepdim=True)
        return (h * (h.square().mean(-1, keepdim=True) + EPS).rsqrt() * weight + bias).to(x.dtype)

    def as_in_llama(x, weight):
        h = widened(x)
        return weight * (h * (h.square().mean(-1, keepdim=True) + EPS).rsqrt()).to(x.dtype)

    functions = {
        "layer": [lambda x, w, b: functional.layer_norm(x, (width,), w, b, EPS), layer_in_steps],
        "RMS": [lambda x, w: functional.rms_norm(x, (width,), w, EPS), as_in_llama],
        "group": [lambda x, w, b: functional.group_norm(x, 2, w, b, EPS)],
        "batch": [lambda x, w, b: functional.batch_norm(x, None, None, w, b, True, eps=EPS)],
    }[kind]
    styles = "expanded", "saved output", "saved unit", "rounded product"
    right = in_every_order("rows", "columns") | styled(*styles)
    mistakes = [
        (TERM, "no variance term"),
        (TERM, "no weight"),
        (SCALE, "n - 1"),
        (EPSILON, "no eps"),
        (EPSILON, "ten times eps"),
        (STALE, "stale scale"),
        (STALE, "output for unit"),
        (NARROW_VALUE, "narrow statistics"),
        *[(TERM, "no mean term"), (STALE, "stale mean")] * centred,
    ]
    wrong = planted(mistakes) | wrong_sums("rows", "a row") | wrong_sums("columns", "dw")
    inputs = (x, weight, bias)[: 2 + centred]
    return functions, inputs, partial(norm_backward, (views, axis), centred), right, wrong


def planted(mistakes):
    return {(kind, how): {"how": how} for kind, how in mistakes}


def styled(*styles):
    return {how: {"how": how} for how in styles}


# Softmax and cross entropy


def softmax(draw, small):
    """Scaled and causal, as attention's own."""
    rows, length = (4, 7) if small else (48, 200)
    seen = torch.arange(length) < torch.linspace(1, length, rows)[:, None]

    def backward(r, dy, y, x, seen, *, total=at_once, how=""):
        scores = (x * 0.5).masked_fill(~seen, -math.inf)
        logsumexp = scores.logsumexp(-1, keepdim=True)
        if how == "no mask":
            scores = x * 0.5
        if how == "mask off by one":
            scores = scores.masked_fill(~functional.pad(seen[:, 1:], (0, 1)), -math.inf)
        if how == "narrow logsumexp":
            logsumexp = r(logsumexp)
        if how == "stale logsumexp":
            logsumexp = logsumexp.roll(1, 0)
        p = (scores - logsumexp).exp() if how else y
        p = p * (p > 1e-4) if how == "small ones flushed" else p
        inner = along_rows(total, r, dy * p) * (how != "no inner product")
        dx = dy * p - p * inner if how == "expanded" else p * (dy - inner)
        return (dx * (1 if how == "no scale" else 0.5),)

    def function(x, seen):
        return (x * 0.5).masked_fill(~seen, -math.inf).softmax(-1)

    mistakes = [
        (TERM, "no inner product"),
        (SCALE, "no scale"),
        (MASK, "no mask"),
        (MASK, "mask off by one"),
        (STALE, "stale logsumexp"),
        (APPROXIMATION, "small ones flushed"),
        (NARROW_VALUE, "narrow logsumexp"),
    ]
    right = in_every_order("total") | styled("recomputed", "expanded")
    wrong = planted(mistakes) | wrong_sums("total", "a row")
    return [function, in_float32(function)], (6 * draw(rows, length), seen), backward, right, wrong


def log_softmax(draw, small):
    def backward(r, dy, y, x, *, total=at_once, how=""):
        p = {"recomputed": x.softmax(-1), "saved softmax": r(x.softmax(-1)), "no exp": y}
        return (dy - p.get(how, y.exp()) * along_rows(total, r, dy),)

    right = in_every_order("total") | styled("recomputed", "saved softmax")
    wrong = planted([(STALE, "no exp")]) | wrong_sums("total", "a row")
    x = 2 * draw(*((4, 7) if small else (32, 500)))
    return [partial(torch.log_softmax, dim=-1)], (x,), backward, right, wrong


def cross_entropy(smoothing, draw, small):
    # Smoothing sums all the log-probabilities, which with more would overflow PyTorch's float16.
    rows, classes = (5, 7) if small else (48, 100 if smoothing else 500)
    x, targets = 3 * draw(rows, classes), (draw(rows).abs() * 1e4).long() % classes
    x[1::2].scatter_(1, targets[1::2, None], 12.0)  # the model has learnt these
    x[0], x[0, 0], targets[2] = 0.0, 8.5, -100  # so that even a few values reach every branch

    def backward(r, dy, y, x, targets, *, total=at_once, how=""):
        valid = (targets != -100)[:, None]
        hot = functional.one_hot(targets.clamp(min=0), classes)
        top = x.amax(-1, keepdim=True)
        logsumexp = top + along_rows(total, r, (x - top).exp()).log()
        logsumexp = logsumexp.roll(1, 0) if how == "stale logsumexp" else logsumexp
        p = (x - logsumexp).exp()
        if how == "by exp2":
            p = ((x - logsumexp) * math.log2(math.e)).exp2()
        if how == "saved log softmax":
            p = r(x - logsumexp).exp()
        if how == "saved softmax":
            p = r(p)
        if how == "narrow logsumexp":
            p = (x - r(logsumexp)).exp()
        if how == "small ones flushed":
            p = p * (p > 2**-12)
        spread = {"no smoothing": 0, "over n - 1": smoothing / (classes - 1)}
        dx = p - hot * (1 - smoothing) - spread.get(how, smoothing / classes)
        dx = dx if how == "ignored row counts" else dx * valid
        dx = dx / (rows if how == "mean over all rows" else valid.sum())
        dx = r(dx) if how == "made in the forward pass" else dx
        dx = without_last(dx) if how == "last class" else dx
        return (dx if how == "no upstream" else dx * dy,)

    mistakes = [
        (TERM, "no upstream"),
        (SCALE, "mean over all rows"),
        (MASK, "ignored row counts"),
        (TAIL, "last class"),
        (STALE, "stale logsumexp"),
        (APPROXIMATION, "small ones flushed"),
        (NARROW_VALUE, "narrow logsumexp"),
        *[(TERM, "no smoothing"), (SCALE, "over n - 1")] * bool(smoothing),
    ]
    right = in_every_order("total") | styled("by exp2", "saved softmax", "made in the forward pass")
    function = partial(functional.cross_entropy, label_smoothing=smoothing)
    wrong = planted(mistakes) | wrong_sums("total", "the normaliser")
    right |= styled("saved log softmax")
    return [function, in_float32(function)], (x, targets), backward, right, wrong


# Attention


def attention(causal, draw, small):
    """Two heads of queries share one of keys and values."""
    length, width = (5, 4) if small else (100, 32)
    seen = torch.ones(length, length, dtype=torch.bool).tril(0 if causal else length)

    def backward(r, do, o, q, k, v, *, over_keys=at_once, over_queries=at_once, how=""):
        scale = (width - (how == "scale of d - 1")) ** -0.5
        scores = r(r(q @ k.mT) * scale) if how == "unfused" else q @ k.mT * scale
        logsumexp = scores.masked_fill(~seen, -math.inf).logsumexp(-1, keepdim=True)
        logsumexp = r(logsumexp) if how == "narrow logsumexp" else logsumexp
        logsumexp = logsumexp.flip(1) if how == "other head's logsumexp" else logsumexp
        masks = {
            "no mask": seen | True,
            "no diagonal": seen & ~torch.eye(length, dtype=torch.bool),
            "one corner": seen.flatten().index_fill(0, torch.tensor(-2), False).view_as(seen),
        }
        if how == "scaled keys":  # for exp2
            scores = q @ r(k * scale / math.log(2)).mT * math.log(2)
        p = (scores - logsumexp).exp() * masks.get(how, seen)
        dp = do @ v.mT
        if how == "unfused":
            p, dp = r(p), r(dp)
        inner = (p * dp if how in ("unfused", "sum of p dp") else do * o).sum(-1, keepdim=True)
        inner = {"no inner product": 0, "stale inner product": inner.roll(1, -2)}.get(how, inner)
        ds = p * (dp - inner)
        operand = same if how == "wide operands" else r
        ds = operand(ds * scale) / scale if how == "scaled first" else operand(ds)
        dq = product(over_keys, r, ds, k) * scale
        dk = product(over_queries, r, ds.mT, q) * (1 if how == "no scale in dk" else scale)
        dv = product(over_queries, r, operand(p).mT, do)
        if how == "heads stored apart":
            dk, dv = r(dk), r(dv)
        heads = slice(1 if how == "one head of the group" else None)
        return dq, dk[:, heads].sum(1, keepdim=True), dv[:, heads].sum(1, keepdim=True)

    def in_steps(q, k, v):
        return (q @ k.mT * width**-0.5).masked_fill(~seen, -math.inf).softmax(-1) @ v

    fused = partial(functional.scaled_dot_product_attention, is_causal=causal, enable_gqa=True)
    mistakes = [
        (TERM, "no inner product"),
        (TERM, "one head of the group"),
        (SCALE, "scale of d - 1"),
        (SCALE, "no scale in dk"),
        (MASK, "no diagonal"),
        (MASK, "one corner"),
        (STALE, "stale inner product"),
        (STALE, "other head's logsumexp"),
        (NARROW_VALUE, "narrow logsumexp"),
        *[(MASK, "no mask")] * causal,
    ]
    styles = "sum of p dp", "scaled first", "wide operands", "heads stored apart", "unfused"
    right = in_every_order("over_keys", "over_queries") | styled(*styles, "scaled keys")
    wrong = planted(mistakes) | wrong_sums("over_keys", "dq") | wrong_sums("over_queries", "dk")
    inputs = tuple(draw(1, heads, length, width) for heads in (2, 1, 1))
    return [fused, in_steps, in_float32(in_steps)], inputs, backward, right, wrong


# Activations


def gelu_slope(x, density=(2 * math.pi) ** -0.5):
    return (1 + (x * math.sqrt(0.5)).erf()) / 2 + x * density * (-x * x / 2).exp()


def tanh_gelu_slope(x, cubic=0.044715, factor=3, store=same):
    root = math.sqrt(2 / math.pi)
    t = store((root * (x + cubic * x**3)).tanh())
    return (1 + t) / 2 + x * (1 - t * t) * root * (1 + factor * cubic * x * x) / 2


def silu_slope(x, s):
    return s * (1 + x * (1 - s))


def polynomial_gelu_slope(x):
    """With formula 7.1.26 of Abramowitz and Stegun for erf, as vector kernels have it."""
    t, bell, total = 1 / (1 + 0.3275911 * math.sqrt(0.5) * x.abs()), (-x * x / 2).exp(), 0.0
    for term in (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592):
        total = (total + term) * t
    return (1 + x.sign() * (1 - total * bell)) / 2 + x * bell / math.sqrt(2 * math.pi)


# By name: the function, and its right and wrong slopes, from r, x and the stored y.
ACTIVATIONS = {
    "GELU": (
        functional.gelu,
        {
            "by erf": lambda r, x, y: gelu_slope(x),
            "by a polynomial": lambda r, x, y: polynomial_gelu_slope(x),
            "saved slope": lambda r, x, y: r(gelu_slope(x)),
        },
        {
            (TERM, "no density"): lambda r, x, y: gelu_slope(x, 0),
            (SCALE, "density of 0.39"): lambda r, x, y: gelu_slope(x, 0.39),
            (APPROXIMATION, "by tanh"): lambda r, x, y: tanh_gelu_slope(x),
            (APPROXIMATION, "by a sigmoid"): lambda r, x, y: silu_slope(
                1.702 * x, (1.702 * x).sigmoid()
            ),
            (APPROXIMATION, "cut off at -3"): lambda r, x, y: gelu_slope(x) * (x > -3),
            (STALE, "at the output"): lambda r, x, y: gelu_slope(y),
            (NARROW_VALUE, "narrow erf"): lambda r, x, y: (
                gelu_slope(x) + (r(erf := (x * math.sqrt(0.5)).erf()) - erf) / 2
            ),
        },
    ),
    "GELU by tanh": (
        partial(functional.gelu, approximate="tanh"),
        {
            "by tanh": lambda r, x, y: tanh_gelu_slope(x),
            "saved slope": lambda r, x, y: r(tanh_gelu_slope(x)),
        },
        {
            (SCALE, "no factor of 3"): lambda r, x, y: tanh_gelu_slope(x, factor=1),
            (SCALE, "cubic of 0.04"): lambda r, x, y: tanh_gelu_slope(x, 0.04),
            (APPROXIMATION, "by erf"): lambda r, x, y: gelu_slope(x),
            (NARROW_VALUE, "narrow tanh"): lambda r, x, y: tanh_gelu_slope(x, store=r),
        },
    ),
    "SiLU": (
        functional.silu,
        {
            "from the input": lambda r, x, y: silu_slope(x, x.sigmoid()),
            "from both": lambda r, x, y: x.sigmoid() + y * (1 - x.sigmoid()),
            "saved sigmoid": lambda r, x, y: silu_slope(x, r(x.sigmoid())),
        },
        {
            (TERM, "only the sigmoid"): lambda r, x, y: x.sigmoid(),
            (APPROXIMATION, "clamped at 5"): lambda r, x, y: silu_slope(
                x.clamp(-5, 5), x.clamp(-5, 5).sigmoid()
            ),
        },
    ),
    "sigmoid": (
        torch.sigmoid,
        {
            "from the output": lambda r, x, y: y * (1 - y),
            "expanded": lambda r, x, y: y - y * y,
            "from the input": lambda r, x, y: x.sigmoid() * (-x).sigmoid(),
        },
        {(STALE, "twice applied"): lambda r, x, y: y.sigmoid() * (1 - y.sigmoid())},
    ),
    "tanh": (
        torch.tanh,
        {
            "from the output": lambda r, x, y: 1 - y * y,
            "factored": lambda r, x, y: (1 - y) * (1 + y),
            "from the input": lambda r, x, y: x.cosh() ** -2,
        },
        {(APPROXIMATION, "linear near 0"): lambda r, x, y: 1 - y * y * (x.abs() > 0.2)},
    ),
    "softplus": (
        functional.softplus,
        {
            "from the input": lambda r, x, y: x.sigmoid(),
            "from the output": lambda r, x, y: -(-y).expm1(),
        },
        {(APPROXIMATION, "linear past 3"): lambda r, x, y: torch.where(x > 3, 1, x.sigmoid())},
    ),
    "leaky ReLU": (
        functional.leaky_relu,
        {
            "from the input": lambda r, x, y: 0.01 + 0.99 * (x > 0).to(x),
            "from the output": lambda r, x, y: 0.01 + 0.99 * (y > 0).to(x),
        },
        {
            (TERM, "no leak"): lambda r, x, y: x > 0,
            (SCALE, "leak of 0.011"): lambda r, x, y: 0.011 + 0.989 * (x > 0).to(x),
            (MASK, "kink at 0.01"): lambda r, x, y: 0.01 + 0.99 * (x > 0.01).to(x),
        },
    ),
}


def activation(name, draw, small):
    def backward(r, dy, y, x, *, slope):
        return (dy * slope(r, x, y),)

    function, *slopes = ACTIVATIONS[name]
    right, wrong = ({key: {"slope": slope} for key, slope in each.items()} for each in slopes)
    x = 2 * draw(*((8, 25) if small else (16, 200)))
    x[0, :3] = torch.tensor([-6, 0.005, 6])  # so that even a few values reach every branch
    return [function, in_float32(function)], (x,), backward, right, wrong


def swiglu(draw, small):
    def backward(r, dy, y, gate, up, *, how=""):
        s = gate.sigmoid()
        silu = r(gate * s) if how == "saved SiLU" else gate * s
        g = {"rounded product": r(dy * up), "no up": dy, "overwritten up": dy * dy * silu}
        slope = s + silu * (1 - s) * (how != "only the sigmoid")
        d_gate, d_up = g.get(how, dy * up) * slope, dy * silu
        d_up = without_last(d_up) if how == "last column" else d_up
        return (d_up, d_gate) if how == "swapped" else (d_gate, d_up)

    def function(gate, up):
        return functional.silu(gate) * up

    mistakes = [
        (TERM, "no up"),
        (TERM, "only the sigmoid"),
        (TAIL, "last column"),
        (INDEX, "swapped"),
        (STALE, "overwritten up"),
    ]
    inputs = tuple(2 * draw(*((4, 7) if small else (16, 200))) for _ in range(2))
    right = styled("fused", "saved SiLU", "rounded product")
    return [function, in_float32(function)], inputs, backward, right, planted(mistakes)


def rotary(draw, small):
    length, width = (3, 4) if small else (50, 32)
    angles = torch.arange(length)[:, None] * torch.logspace(0, -4, width // 2).repeat(2)

    def turned(x):
        first, second = x.chunk(2, -1)
        return torch.cat([-second, first], -1)

    def backward(r, dy, y, x, cos, sin, *, how=""):
        if how == "positions off by one":
            cos, sin = cos.roll(1, 0), sin.roll(1, 0)
        if how == "slowest pair left alone":
            sin = sin * (angles[1] > angles[1].min())
        store = r if how == "unfused" else same
        other = turned(dy * sin) if how == "turned last" else turned(dy) * sin
        other = {"not inverted": -other, "no sine": 0 * other}.get(how, other)
        return (store(dy * cos) - store(other),)

    mistakes = [
        (TERM, "no sine"),
        (SCALE, "not inverted"),
        (INDEX, "positions off by one"),
        (TAIL, "slowest pair left alone"),
    ]
    inputs = draw(2, length, width), Fixed(angles.cos()), Fixed(angles.sin())
    functions = [lambda x, cos, sin: x * cos + turned(x) * sin]
    return functions, inputs, backward, styled("fused", "unfused", "turned last"), planted(mistakes)


# Products


def linear(draw, small):
    rows, width, units = (5, 3, 7) if small else (300, 24, 200)

    def backward(r, dy, y, x, w, b, *, over_units=at_once, over_rows=at_once, for_bias=at_once):
        return product(over_units, r, dy, w), product(over_rows, r, dy.T, x), for_bias(r, dy)

    right = in_every_order("over_units", "over_rows", "for_bias")
    wrong = wrong_sums("over_units", "dx") | wrong_sums("over_rows", "dw")
    wrong |= wrong_sums("for_bias", "db")
    wrong[SCALE, "db is a mean"] = {"for_bias": lambda r, x: x.mean(0)}
    inputs = draw(rows, width), draw(units, width) / math.sqrt(width), draw(units)
    return [functional.linear], inputs, backward, right, wrong


def matmul(draw, small):
    """One matrix is shared by a batch."""
    batch, rows, width = (3, 2, 4) if small else (96, 8, 16)

    def backward(r, dy, y, a, b, *, total=at_once, how=""):
        return dy @ (b if how == "not transposed" else b.T), total(r, a.mT @ dy)

    wrong = planted([(INDEX, "not transposed")]) | wrong_sums("total", "the batch")
    inputs = draw(batch, rows, width), draw(width, width)
    return [torch.matmul], inputs, backward, in_every_order("total"), wrong


def convolution(draw, small):
    batch, channels, size = (2, 2, 3) if small else (4, 8, 13)
    window = {"kernel_size": 3, "padding": 1, "stride": 2}

    def backward(r, dy, y, x, w, b, *, total=at_once, how=""):
        w = w.flip(2, 3) if how == "flipped filter" else w
        columns = w.flatten(1).T @ dy.flatten(2)
        columns = r(columns) if how == "stored columns" else columns
        dx = functional.fold(columns, size, **window)
        if how == "transposed convolution":
            dx = functional.conv_transpose2d(dy, w, stride=2, padding=1)
        dx = without_last(dx) if how == "last column" else dx
        padded = functional.pad(x, (1,) * 4, "replicate" if how == "edge padding" else "constant")
        patches = functional.unfold(padded, 3, stride=2).mT.flatten(0, 1)
        g = dy.movedim(1, -1).flatten(0, 2)
        return dx, product(total, r, g.T, patches).view_as(w), total(r, g)

    mistakes = [(INDEX, "flipped filter"), (TAIL, "last column"), (MASK, "edge padding")]
    right = in_every_order("total") | styled("stored columns", "transposed convolution")
    inputs = draw(batch, channels, size, size), draw(6, channels, 3, 3) / 8, draw(6)
    function = partial(functional.conv2d, stride=2, padding=1)
    return [function], inputs, backward, right, planted(mistakes) | wrong_sums("total", "dw")


def causal_convolution(draw, small):
    """Of each channel alone, as in Mamba."""
    channels, length = (2, 7) if small else (16, 150)

    def backward(r, dy, y, x, w, *, total=at_once, how=""):
        mode = "circular" if how == "wraps around" else "constant"
        later = functional.pad(dy, (0, 3), mode).unfold(-1, 4, 1)
        earlier = functional.pad(x, (3, 0)).unfold(-1, 4, 1)
        dx = (later * (w if how == "flipped filter" else w.flip(-1))).sum(-1)
        return dx, total(r, (dy[..., None] * earlier).transpose(1, 2).flatten(0, 1))[:, None]

    def function(x, w):
        return functional.conv1d(x, w, padding=3, groups=channels)[..., :length]

    wrong = planted([(MASK, "wraps around"), (INDEX, "flipped filter")]) | wrong_sums("total", "dw")
    inputs = draw(2, channels, length), draw(channels, 1, 4) / 2
    return [function], inputs, backward, in_every_order("total"), wrong


def embedding(draw, small):
    """A few tokens are common, as in text."""
    count, tokens, width = (9, 4, 3) if small else (600, 40, 16)
    ids = (draw(count).abs() ** 3).long() % tokens
    ids[0], ids[-3:] = 1, 0

    def backward(r, dy, y, ids, table, *, total=at_once, how=""):
        hot = functional.one_hot(ids, tokens).to(dy)
        if how != "padding learns":
            hot[:, 1] = 0
        if how == "writes race":
            hot *= hot.cumsum(0) == 1
        return None, product(total, r, hot.T, dy)

    def function(ids, table):
        """The mask makes the padding's true gradient 0, so that finite differences agree."""
        return functional.embedding(ids, table, padding_idx=1) * (ids != 1)[:, None]

    wrong = planted([(MASK, "padding learns"), (TERM, "writes race")]) | wrong_sums("total", "dw")
    return [function], (ids, draw(tokens, width)), backward, in_every_order("total"), wrong


# Scans


def cumulative_sum(draw, small):
    def backward(r, dy, y, x, *, how=""):
        if how == "in chunks" or how == "carry lost":
            dx, carry = torch.empty_like(dy), 0.0
            for tile in reversed(tiles(dy.shape[1])):
                dx[:, tile] = dy[:, tile].flip(1).cumsum(1).flip(1) + carry
                carry = dx[:, tile][:, :1] * (how == "in chunks")
            return (dx,)
        if how == "by a triangle":
            return (dy @ torch.ones(dy.shape[1], dy.shape[1]).tril().to(dy),)
        sums = [dy[:, -1]]
        for term in dy.flip(1).T[1:]:
            sums.append((r if how == "narrow state" else same)(sums[-1] + term))
        return (torch.stack(sums[::-1], 1) - dy * (how == "exclusive"),)

    mistakes = [(TERM, "carry lost"), (INDEX, "exclusive"), (NARROW_SUM, "narrow state")]
    right = styled("in sequence", "in chunks", "by a triangle")
    x = draw(*((2, 7) if small else (8, 300)))
    return [partial(torch.cumsum, dim=1)], (x,), backward, right, planted(mistakes)


def recurrence(draw, small):
    """h = a h + x, with its state in float32, as in a state-space model."""
    length, width = (5, 3) if small else (48, 32)

    def function(a, x):
        states = [widened(x[0])]
        for t in range(1, length):
            states.append(a[t] * states[-1] + x[t])
        return torch.stack(states).to(x.dtype)

    def backward(r, dy, y, a, x, *, how=""):
        decay, g = a.roll(0 if how == "decay off by one" else -1, 0), dy.clone()
        if how == "in parallel":
            for step in (2**i for i in range(length.bit_length())):
                g[:-step] = g[:-step] + decay[:-step] * g[step:]
                decay[:-step] = decay[:-step] * decay[step:]
        else:
            for t in reversed(range(length - 1)):
                g[t] += decay[t] * g[t + 1] * (how != "carry lost" or t != length // 2)
                g[t] = r(g[t]) if how == "narrow state" else g[t]
        h = y if how == "saved output" else function(a, x)
        before = h if how == "state after the step" else functional.pad(h[:-1], (0, 0, 1, 0))
        return g * before, g

    mistakes = [
        (TERM, "carry lost"),
        (INDEX, "decay off by one"),
        (STALE, "state after the step"),
        (NARROW_SUM, "narrow state"),
    ]
    inputs = (draw(length, width) + 5).sigmoid(), draw(length, width)
    right = styled("in sequence", "in parallel", "saved output")
    return [function], inputs, backward, right, planted(mistakes)


FAMILIES = {
    **{f"{kind} norm": partial(norm, kind) for kind in ("layer", "RMS", "group", "batch")},
    "softmax": softmax,
    "log softmax": log_softmax,
    "cross entropy": partial(cross_entropy, 0.0),
    "smoothed cross entropy": partial(cross_entropy, 0.1),
    "attention": partial(attention, False),
    "causal attention": partial(attention, True),
    **{name: partial(activation, name) for name in ACTIVATIONS},
    "SwiGLU": swiglu,
    "rotary": rotary,
    "linear": linear,
    "matmul": matmul,
    "convolution": convolution,
    "causal convolution": causal_convolution,
    "embedding": embedding,
    "cumulative sum": cumulative_sum,
    "recurrence": recurrence,
}


@dataclass
class Fixed:
    """An input that needs no gradient."""

    values: torch.Tensor


def problems(family, dtype, seed, small=False):
    """One for each way to write the function. The `small` ones suit a whole Jacobian."""
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(seed))
    functions, tensors, backward, right, wrong = FAMILIES[family](draw, small)
    dtype = getattr(torch, dtype)

    def given(x):
        if isinstance(x, Fixed):
            return x.values.to(dtype)
        return x.to(dtype).requires_grad_() if x.is_floating_point() else x

    def kernels(options):
        return {key: kernel_of(functions[0], partial(backward, **x)) for key, x in options.items()}

    if dtype == torch.float32:
        wrong = {key: x for key, x in wrong.items() if key[0] not in NARROW}
    inputs = tuple(map(given, tensors))
    found = [
        Problem(f, inputs, {"PyTorch": f, **kernels(right)}, kernels(wrong)) for f in functions
    ]
    if "attention" in family:  # its last form asks for scores in float32
        del found[-1].right["unfused"]
    return found


def gradients(function, inputs, count, dtype=None):
    """Stacked, for so many seeded upstream gradients. `dtype` is a new type for the inputs."""
    inputs = [x.to(dtype) if dtype and x.is_floating_point() else x for x in inputs]
    y, wanted = function(*inputs), [x for x in inputs if x.requires_grad]
    draws = torch.randn(count, *y.shape, generator=torch.Generator().manual_seed(-1))
    draws = draws.half().bfloat16().to(y.dtype)  # every type holds these
    found = (torch.autograd.grad(y, wanted, dy, retain_graph=True) for dy in draws)
    return [torch.stack(each).double() for each in zip(*found, strict=True)]


def errors(case, kernel, count=1):
    """Of each gradient against float64: at each place, the RMS over so many upstream gradients."""
    exact = gradients(case.function, case.inputs, count, torch.float64)
    pairs = zip(gradients(kernel, case.inputs, count), exact, strict=True)
    return [(x - y).square().mean(0).sqrt().nan_to_num(torch.inf) for x, y in pairs]


def above_noise(case, count=4):
    """The wrong kernels with 3 times the error of the worst right one, or 10 times at one value.

    A value's error is held against the worst that a right kernel has there, or one rounding of it.
    PyTorch's own kernel sets no standard, since on a CPU it adds some gradients in 16 bits.
    """
    limits = torch.finfo(next(x.dtype for x in case.inputs if x.requires_grad))
    right = [errors(case, x, count) for name, x in case.right.items() if name != "PyTorch"]
    exact, noise = gradients(case.function, case.inputs, count, torch.float64), []
    for x, y in zip(map(torch.stack, zip(*right, strict=True)), exact, strict=True):
        rounding = y.abs().amax(0).clamp(min=limits.smallest_normal) * limits.eps / 2
        noise.append((x.flatten(1).norm(dim=1).max(), torch.maximum(x.amax(0), rounding)))

    def stands_out(kernel):
        pairs = zip(errors(case, kernel, count), noise, strict=True)
        return any(x.norm() > 3 * whole or (x > 10 * each).any() for x, (whole, each) in pairs)

    return {key: kernel for key, kernel in case.wrong.items() if stands_out(kernel)}

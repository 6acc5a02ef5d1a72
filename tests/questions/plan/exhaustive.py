"""The true optimum of a plan, by checking assignments from the cheapest up."""

from itertools import product

import nnprec
from tests.networks import SUITE, dense, mlp


def optimum(path, dtypes, min_digits, **options):
    runs = nnprec.analyze(path, dtype=dtypes, measure=False, **options).runs
    names = [layer.name for layer in runs[0].layers]

    def settings(choice):
        return [f"layers.{name}={dtype}" for name, dtype in zip(names, choice, strict=True)]

    def cost(choice):
        quick = options | {"samples": 1, "measure": False}
        return nnprec.analyze(path, dtype=dtypes[0], set=settings(choice), **quick).runs[0].bytes

    # Bytes add over layers, so one change at a time prices every assignment.
    plain = [dtypes[0]] * len(names)
    base = cost(plain)
    extra = [
        {dtype: cost([*plain[:i], dtype, *plain[i + 1 :]]) - base for dtype in dtypes}
        for i in range(len(names))
    ]
    for choice in sorted(
        product(dtypes, repeat=len(names)), key=lambda c: sum(map(dict.get, extra, c))
    ):
        report = nnprec.check(
            path, dtype=dtypes[0], set=settings(choice), min_digits=min_digits, **options
        )
        if report.passed:
            return report.runs[0].bytes
    return None


def small(shape, layers):
    return lambda: {"shape": shape, "layers": layers}


SMALL = {
    "funnel": small(48, mlp(24, 8, 2, activation=None)),
    "tanh": small(16, mlp(32, 4, activation="tanh")),
    "relu": small(32, mlp(16, 16, 1)),
    "classifier": small(24, [*mlp(24, 6, activation="gelu"), "softmax"]),
    "normalised": small(16, [dense(40), "layer_norm", dense(12, "silu"), dense(3)]),
    "chain": small(12, mlp(20, 12, 28, 8, 4, activation=None)),
    **{
        name: SUITE[name]
        for name in ("gated", "saturating tanh", "offset norm", "trained regressor")
    },
}

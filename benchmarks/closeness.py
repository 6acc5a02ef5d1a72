"""How often `nnprec.assert_close` and `torch.testing.assert_close` judge a kernel rightly.

`python -m benchmarks.closeness [FIRST_SEED [SEEDS]]`. It lists each kernel that we judge wrongly.
"""

import sys
import timeit
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch

import nnprec
from tests.questions.verify.kernel_cases import DTYPES, ELEMENTWISE, KERNELS, above_noise, problem

LENGTHS = (16, 256, 4096)  # of the sums
ROW_LENGTHS = (256,)  # of the elementwise kernels' 16 rows


def rejects(assertion: Callable[..., None], *args: Any) -> bool:
    try:
        assertion(*args)
    except AssertionError:
        return True
    return False


def main(first: int = 100, count: int = 1) -> None:
    torch.set_num_threads(1)
    rows: dict[str, dict[str, list[list[int]]]] = defaultdict(lambda: defaultdict(list))
    sizes = [*product(KERNELS, LENGTHS), *product(ELEMENTWISE, ROW_LENGTHS)]
    for size, dtype, seed in product(sizes, DTYPES, range(first, first + count)):
        setting = *size, dtype, seed
        case = problem(*setting)
        exact, own, visible = case.exact(), case.right["PyTorch"], above_noise(case)
        for name, y in (case.right | case.wrong).items():
            ours = rejects(nnprec.assert_close, y, case.function, *case.inputs)
            theirs = [rejects(torch.testing.assert_close, y, x) for x in (own, exact.to(y.dtype))]
            if name in case.right:
                kind = size[0] if size[0] in KERNELS else "elementwise kernels"
                rows["right"][f"Correct {kind}"].append([1, ours, *theirs])
            else:
                rows["wrong" if name in visible else "faint"][name].append([1, ours, *theirs])
            if ours if name in case.right else name in visible and not ours:
                print(f"{setting}: '{name}' was {'rejected' if ours else 'passed'}")

    print("\n| Kernels | Count | nnprec rejects | PyTorch, against its own | Against float64 |")
    print("|---|--:|--:|--:|--:|")
    titles = {
        "right": "**All correct kernels**",
        "wrong": "**All mistakes**",
        "faint": "Mistakes within the noise",
    }
    for kind, title in titles.items():
        every = [counts for row in rows[kind].values() for counts in row]
        for name, row in (({} if kind == "faint" else rows[kind]) | {title: every}).items():
            print(f"| {name} | {' | '.join(map(str, np.sum(row, 0)))} |")
    a, b = torch.randn(2, 256, 256).half()
    call = partial(nnprec.assert_close, a @ b, torch.matmul, a, b)
    print(f"\nA product of 256 x 256 takes {np.median(timeit.repeat(call, number=1)):.2f} s.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

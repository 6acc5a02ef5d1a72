"""How often `nnprec.assert_gradients_close` and its two rivals judge a backward kernel rightly.

`python -m benchmarks.gradient_closeness [FIRST_SEED [SEEDS]]`. It lists each kernel that we judge
wrongly. The rivals are the rule of twice PyTorch's error, and `torch.autograd.gradcheck`.
"""

import sys
from collections import defaultdict
from functools import cache
from itertools import product
from typing import Any

import numpy as np
import torch

import nnprec
from benchmarks.closeness import rejects
from tests.questions.verify.gradient_cases import (
    DTYPES,
    FAMILIES,
    Problem,
    above_noise,
    errors,
    problems,
)


def exceeds_twice(case: Problem, kernel: Any) -> bool:
    """As FlashAttention's tests have it: by each gradient's largest error against float64."""
    pairs = zip(errors(case, kernel), errors(case, case.function), strict=True)
    return any(ours.max() > 2 * theirs.max() for ours, theirs in pairs)


@cache
def fails_gradcheck(family: str, seed: int, form: int, name: Any) -> bool:
    """As it is meant to be used: in float64, on tensors that are small enough for a Jacobian."""
    case = problems(family, "float64", seed, small=True)[form]
    kernel = (case.right | case.wrong)[name]
    return not torch.autograd.gradcheck(kernel, case.inputs, raise_exception=False)


def main(first: int = 100, count: int = 1) -> None:
    torch.set_num_threads(1)
    rows: dict[tuple[str, str], list[list[int]]] = defaultdict(list)
    for family, dtype, seed in product(FAMILIES, DTYPES, range(first, first + count)):
        for form, case in enumerate(problems(family, dtype, seed)):
            visible, bits = above_noise(case), "float32" if dtype == "float32" else "16 bits"
            for name, kernel in (case.right | case.wrong).items():
                ours = rejects(nnprec.assert_gradients_close, kernel, case.function, *case.inputs)
                theirs = exceeds_twice(case, kernel), fails_gradcheck(family, seed, form, name)
                if name in case.right:
                    titles = ["Correct kernels"]
                elif name not in visible:
                    titles = ["Mistakes within the noise"]
                else:  # by kind too, in 16 bits
                    titles = ["All mistakes"] if bits == "float32" else ["All mistakes", name[0]]
                for title in titles:
                    rows[bits, title].append([1, ours, *theirs])
                if ours if name in case.right else name in visible and not ours:
                    verdict = "rejected" if ours else "passed"
                    print(f"{family, form, dtype, seed}: {name} was {verdict}", flush=True)

    print("\n| Type | Kernels | Count | nnprec rejects | Twice PyTorch's error | gradcheck |")
    print("|---|---|--:|--:|--:|--:|")
    for key in sorted(rows):
        print(f"| {' | '.join([*key, *map(str, np.sum(rows[key], 0))])} |")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

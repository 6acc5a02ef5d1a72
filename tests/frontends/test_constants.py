"""A stored 16-bit tensor shows a `finfo(dtype).min` in its codes."""

import ml_dtypes
import numpy as np
import pytest

from nnprec.data.stored import Stored
from nnprec.frontends.shared.dtypes import Constant


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(("share", "found"), [(1, True), (-1, True), (0.5, False), (np.inf, False)])
def test_the_largest_value_of_either_sign_is_found(dtype, share, found):
    values, largest = np.linspace(-2, 2, 5000).astype(dtype), float(ml_dtypes.finfo(dtype).max)
    values[7] = share * largest
    assert Constant.of(Stored.holding(values, "x")).extreme == (largest if found else 0)

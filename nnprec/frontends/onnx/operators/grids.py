"""Sampling an image at computed points."""

from nnprec.frontends.onnx.operators.registry import operator
from nnprec.frontends.shared.registry import Ints, choose
from nnprec.graph.tensor import Tensor
from nnprec.ops.grids import affine_grid, grid_sample


@operator()
def GridSample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Tensor:
    mode = choose("mode", mode.removeprefix("bi"), "nearest", "linear", "cubic")
    padding = choose("padding_mode", padding_mode, "zeros", "border", "reflection")
    return grid_sample(x, grid, mode, padding, corners=bool(align_corners))


@operator()
def AffineGrid(theta: Tensor, size: Ints, *, align_corners: int = 0) -> Tensor:
    return affine_grid(theta, [*size[2:]], corners=bool(align_corners))

"""The kernels that autograd launches. Each takes the gradient of a result first.

One that is linear in it, and reads no saved result, is the adjoint of its forward operator. The
others follow PyTorch's formulas, since what they read back has been rounded.
"""

from nnprec.frontends.torch.operators.backward import (  # noqa: F401
    activations,
    attention,
    losses,
    movement,
    norms,
    recurrent,
    windows,
)

"""A function's backward pass, as a function that can be traced."""

import torch


def backward_of(function):
    """It takes the gradient of the result, and then the function's own arguments."""

    def gradients(gradient, *tensors):
        with torch.enable_grad():
            tensors = [x.detach().requires_grad_(x.is_floating_point()) for x in tensors]
            tracked = [x for x in tensors if x.requires_grad]
            found = torch.autograd.grad(function(*tensors), tracked, gradient, allow_unused=True)
        return [x for x in found if x is not None]

    return gradients

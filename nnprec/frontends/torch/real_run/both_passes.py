"""A kernel's forward and backward pass, and those of the function that defines it.

A tensor has the name of its argument or parameter, such as `weight`, or else is `inputs[0]`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np
import torch

from nnprec.errors import UserError, quoted
from nnprec.frontends.torch.model.borrowing import Intercepting, undoing_draws
from nnprec.frontends.torch.model.step import last_nodes
from nnprec.frontends.torch.model.user_model import (
    TURN,
    TorchModel,
    named_outputs,
    parameters_of,
    summary,
)
from nnprec.frontends.torch.private import (
    AccumulateGrad,
    TorchDispatchMode,
    keystr,
    tree_flatten_with_path,
    tree_map_only,
    tree_unflatten,
)
from nnprec.frontends.torch.tracing.one_call import name_of, paired
from nnprec.numerics.arrays import Shape

# PyTorch's generator might repeat the user's own seeded inputs, so NumPy's draws the upstream
# gradients. Its first draw, which is all that a loss gets, is far from 0 and from 1.
_SEED = 20_258

Tensors = Mapping[str, Any]  # by name


@dataclass(frozen=True)
class KernelRun:
    results: Tensors  # named as a function's outputs are
    upstream: Tensors  # of the results that have a gradient
    gradients: Tensors  # as `x.grad`, and zero where the kernel gave None
    absent: frozenset[str]  # those that were None
    unjudged: Sequence[Shape]  # of other tensors that the kernel reads, and that require a gradient

    def has_gradients_of(self, other: "KernelRun") -> bool:
        return all(map(torch.equal, self.gradients.values(), other.gradients.values()))


class BothPasses:
    def __init__(
        self, kernel: Callable[..., Any], function: Callable[..., Any], inputs: Sequence[object]
    ) -> None:
        self._kernel, self._function = kernel, function
        # If only one of them is a module, the other reads its parameters.
        modules = [*_modules(kernel, function)] or [torch.nn.Module()]
        self._module, self._defining = modules[0], modules[-1]
        self._parameters = _paired_parameters(self._module, self._defining)
        paths, self._structure = tree_flatten_with_path(tuple(inputs))
        names = _argument_names(function, len(inputs), self._parameters)
        self._leaves = {names[path[0].idx] + keystr(path[1:]): x for path, x in paths}
        floats = {name: x for name, x in self._leaves.items() if _is_float(x)}
        self._wanted = [name for name, x in floats.items() if x.requires_grad] or [*floats]
        if not self._wanted and not self._parameters:
            hint = "give a floating-point tensor, or a module with parameters that require one"
            raise UserError("nothing has a gradient", place="inputs", hint=hint)
        self._read = self._tensors_read()

    @property
    def tensors(self) -> list[Any]:
        """What the function's passes take: its arguments' tensors, and then its module's."""
        return [*self._read.values()]

    def unlike_parameters(self) -> list[str]:
        """Those whose values differ between the two modules, even in the narrower one's type."""
        return [name for name, pair in self._parameters.items() if not _are_alike(*pair)]

    def run(self, strided: bool = False) -> KernelRun:
        """On copies of the inputs. `strided` lays the same upstream gradients out otherwise."""
        tensors = [*filter(torch.is_tensor, self._leaves.values()), *self._module.parameters()]
        device = next((x.device for x in tensors if not x.is_cpu), "cpu")
        with TURN, torch.inference_mode(False), torch.enable_grad(), undoing_draws(device):
            sources = {name: _copy(self._leaves[name]).requires_grad_() for name in self._wanted}
            copies = [
                _Copy.apply(sources.get(name, x.detach())) if torch.is_tensor(x) else x
                for name, x in self._leaves.items()
            ]
            sources |= {name: x for name, (x, _) in self._parameters.items()}
            with _left_as_found(self._module):
                returned = self._kernel(*tree_unflatten(copies, self._structure))
                if not (results := named_outputs(returned)):
                    raise UserError(f"it gives {returned!r:.40}, and no tensor", place="kernel")
                kept = {name: y.detach().clone() for name, y in results.items()}
                upstream = _upstream(results)
                laid = {name: (_strided if strided else _copy)(x) for name, x in upstream.items()}
                try:
                    found = _gradients(results, sources, laid)
                except Exception as error:
                    raise AssertionError(f"The backward pass raises {summary(error)}") from error
        absent = frozenset(name for name, x in found.items() if x is None)
        unjudged = [x.shape for x in _leaves_under(results) - {*sources.values()}]
        return KernelRun(kept, upstream, _dense(found, sources), absent, sorted(unjudged))

    def operators(self) -> set[str]:
        """Those of PyTorch that the kernel's passes run, as layers name them."""
        seen = _Operators()
        with seen:
            self.run()
        return seen.names

    def results(self) -> Callable[..., Any]:
        """The function, of `tensors`."""
        call, names = self._calling(), [*self._read]

        def results(*tensors: Any) -> Any:
            return call(dict(zip(names, tensors, strict=True)))

        results.__name__ = name_of(self._function)
        return results

    def gradients(self, run: KernelRun, saves_narrow: bool = False) -> Callable[..., Tensors]:
        """The function's, from `tensors` and then the upstream gradients."""
        call, names, wanted = self._calling(), [*self._read], [*self._wanted, *self._parameters]
        outputs, differentiated = [*run.results], [*run.upstream]

        def gradients(*tensors: Any) -> Tensors:
            # Which kernels PyTorch picks depends on which tensors require a gradient.
            named = {name: x.detach() for name, x in zip(names, tensors, strict=False)}
            sources = {name: named[name].requires_grad_() for name in wanted}
            upstream = dict(zip(differentiated, tensors[len(names) :], strict=True))
            narrowest = min(filter(_is_float, tensors), key=lambda x: x.itemsize).dtype
            with torch.enable_grad(), _saving_in(narrowest) if saves_narrow else nullcontext():
                results = paired(outputs, named_outputs(call(named)))
            return _dense(_gradients(results, sources, upstream), sources)

        gradients.__name__ = f"the gradient of {name_of(self._function)}"
        return gradients

    def _tensors_read(self) -> dict[str, Any]:
        tensors = {name: x for name, x in self._leaves.items() if torch.is_tensor(x)}
        tensors |= {name: x for name, (_, x) in self._parameters.items()}
        trained = {id(x) for _, x in self._parameters.values()}
        held = [*self._defining.parameters(), *self._defining.buffers()]
        return tensors | {f"#{i}": x for i, x in enumerate(held) if id(x) not in trained}

    def _calling(self) -> Callable[[Tensors], Any]:
        """Calls the function with others in place of `tensors`. A module stays in its mode."""
        function, module, leaves = self._function, self._defining, self._leaves
        structure, originals = self._structure, self._read

        def call(tensors: Tensors) -> Any:
            copies = {name: x.clone() for name, x in tensors.items()}  # it may write to them
            held = {id(originals[name]): x for name, x in copies.items() if name not in leaves}
            arguments = tree_unflatten([copies.get(*each) for each in leaves.items()], structure)
            with _holding(module, held), Intercepting(partial(_substituted, held)):
                return function(*arguments)

        return call


def _modules(*functions: Any) -> Iterator[Any]:
    """Those that they are, or are methods of, with or without some arguments given."""
    for function in functions:
        while isinstance(function, partial):
            function = function.func
        if isinstance(owner := getattr(function, "__self__", function), torch.nn.Module):
            yield owner


def _paired_parameters(kernel: Any, function: Any) -> dict[str, tuple[Any, Any]]:
    """Each of the kernel's that is trained, with the function's of that name or position."""
    ours, theirs = dict(kernel.named_parameters()), dict(function.named_parameters())
    twins = paired([*ours], theirs)
    shapes = [[x.shape for x in each.values()] for each in (ours, twins)]
    if shapes[0] != shapes[1]:
        cause = f"its parameters, {quoted([*theirs]) or 'none'}, do not match the kernel's"
        hint = f"it needs {quoted([*ours])}, by name or in that order, and with the same shapes"
        raise UserError(cause, place="function", hint=hint)
    return {name: (x, twins[name]) for name, x in ours.items() if x.requires_grad}


def _are_alike(*pair: Any) -> bool:
    dtype = min(pair, key=lambda x: x.itemsize).dtype
    return bool(torch.equal(*(x.to("cpu", dtype) for x in pair)))


def _argument_names(function: Any, count: int, taken: Mapping[str, Any]) -> list[str]:
    parameters = parameters_of(TorchModel(function, "", "")).values()
    own = [x.name for x in takewhile(lambda x: x.kind < x.VAR_POSITIONAL, parameters)]
    return [
        own[i] if i < len(own) and own[i] not in taken else f"inputs[{i}]" for i in range(count)
    ]


def _is_float(x: Any) -> bool:
    return bool(torch.is_tensor(x) and x.is_floating_point())


def _copy(x: Any) -> Any:
    """With the same strides, even if it has gaps, which `clone` would close."""
    return deepcopy(x.detach())


class _Copy(torch.autograd.Function):  # type: ignore[misc]
    """Its result is no leaf, so a kernel may write to it."""

    @staticmethod
    def forward(ctx: Any, x: Any) -> Any:
        ctx.set_materialize_grads(False)
        return _copy(x)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        return gradient


def _upstream(results: Tensors) -> dict[str, Any]:
    """A kernel may declare that some of its results have no gradient, but not that none has."""
    random = np.random.default_rng(_SEED)
    floats = {name: y for name, y in results.items() if _is_float(y)}
    chosen = {name: y for name, y in floats.items() if y.requires_grad} or floats
    return {name: y.new_tensor(random.standard_normal(y.shape)) for name, y in chosen.items()}


def _strided(x: Any) -> Any:
    """The same values, with the axes in reverse order in memory, and a gap after each."""
    axes = [*reversed(range(x.ndim))]
    return x.new_zeros(*x.permute(axes).shape, 2)[..., 0].permute(axes).copy_(x)


def _gradients(results: Tensors, sources: Tensors, upstream: Tensors) -> dict[str, Any]:
    """None for a source that no result depends on."""
    names, found = [name for name in upstream if results[name].requires_grad], [None] * len(sources)
    if names:
        ys, given = ([each[name] for name in names] for each in (results, upstream))
        found = torch.autograd.grad(ys, [*sources.values()], given, allow_unused=True)
    return {f"{name}.grad": x for name, x in zip(sources, found, strict=True)}


def _leaves_under(results: Tensors) -> set[Any]:
    """The tensors to which autograd would pass their gradients."""
    return {x.variable for x in last_nodes(results.values()) if isinstance(x, AccumulateGrad)}


def _dense(gradients: Tensors, sources: Tensors) -> dict[str, Any]:
    pairs = zip(gradients.items(), sources.values(), strict=True)
    return {name: torch.zeros_like(x) if g is None else g.to_dense() for (name, g), x in pairs}


@contextmanager
def _saving_in(dtype: Any) -> Iterator[None]:
    """Autograd saves the forward pass's values in this type.

    The statistics that a fused operator saves for itself require no gradient, and stay as they are.
    Attention for which PyTorch has no fused kernel stores its scores, and does not widen them.
    """

    def stored(x: Any) -> Any:
        is_value = x.requires_grad and x.is_floating_point()
        return x.to(dtype).to(x.dtype) if is_value else x

    before = torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()  # it holds on a CPU too
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
    try:
        with torch.autograd.graph.saved_tensors_hooks(lambda x: stored(x).detach(), lambda x: x):
            yield
    finally:
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(before)


class _Operators(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names.add(operator._opname.strip("_"))
        return operator(*args, **kwargs or {})


@contextmanager
def _left_as_found(module: Any) -> Iterator[None]:
    """A kernel may hold a parameter itself, so it gets the real one, which is then put back."""
    saved = [(x, x.detach().clone(), x.grad) for x in module.parameters()]
    try:
        for x, _, gradient in saved:
            x.grad = None if gradient is None else gradient.clone()
        with _holding(module, {id(x): x.clone() for x in module.buffers()}):
            yield
    finally:
        for x, values, gradient in saved:
            x.data.copy_(values)
            x.grad = gradient


@contextmanager
def _holding(module: Any, others: Mapping[int, Any]) -> Iterator[None]:
    """Puts others in place of the parameters and buffers that have these ids."""
    holders = [x for each in module.modules() for x in (each._parameters, each._buffers)]
    slots = [(holder, key, x) for holder in holders for key, x in holder.items() if id(x) in others]
    try:
        for holder, key, x in slots:
            holder[key] = others[id(x)]
        yield
    finally:
        for holder, key, x in slots:
            holder[key] = x


def _substituted(others: Mapping[int, Any], function: Any, args: Any, kwargs: Any) -> Any:
    """For code that holds a parameter itself, and not its module."""
    args, kwargs = tree_map_only(torch.Tensor, lambda x: others.get(id(x), x), (args, kwargs))
    return function(*args, **kwargs)

"""Runs operators on fake tensors, once for each kind of call. Equal blocks repeat the same few."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from nnprec.frontends.torch.private import (
    FakeTensor,
    StorageWeakRef,
    snapshot,
    without_dispatch,
    without_python_dispatcher,
)
from nnprec.frontends.torch.tracing.reading import is_random

_CPU = torch.device("cpu")
_PLAIN = {bool, int, float, str, type(None)}
_PLAIN |= {torch.dtype, torch.device, torch.layout, torch.memory_format}


class _Form(NamedTuple):
    """All that an operator can see of an ordinary fake tensor."""

    dtype: Any
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Outcome(NamedTuple):
    form: _Form
    source: int | None  # among the operands, of the one whose storage it has
    is_source: bool  # the operator gave that very tensor back


class _Odd(Exception):
    """An operand has more to it than a key would show."""


class Shapes:
    def __init__(self, fakes: Any, above_autograd: bool) -> None:
        self._fakes, self._above = fakes, above_autograd
        self._known: dict[Hashable, _Outcome | None] = {}

    def run(self, target: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """The result, and a twin that has its storage and that keeps its present shape."""
        operands: list[Any] = []
        try:
            key = target, _key((args, *kwargs.items()), operands), self._settings()
        except _Odd:
            key = None
        if outcome := self._known.get(key):
            return self._again(outcome, operands)
        result = target(*args, **kwargs)
        if key and key not in self._known:
            self._known[key] = _outcome(result, operands) if _is_steady(target) else None
        return result, snapshot(result)

    def _settings(self) -> Hashable:
        if self._above and torch.is_grad_enabled():  # a result would have a history
            raise _Odd
        casts = torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")
        modes = torch.get_default_dtype(), torch.is_inference_mode_enabled()
        return *casts, torch.get_autocast_dtype("cpu"), *modes

    def _again(self, outcome: _Outcome, operands: list[Any]) -> tuple[Any, Any]:
        form, source = outcome.form, None if outcome.source is None else operands[outcome.source]
        with without_python_dispatcher(), without_dispatch():
            twin = torch.empty_strided(form.shape, form.strides, dtype=form.dtype, device="meta")
            if source is not None:
                twin.set_(source.untyped_storage(), form.offset, form.shape, form.strides)
            return source if outcome.is_source else FakeTensor(self._fakes, twin, _CPU), twin


def _key(x: Any, operands: list[Any]) -> tuple[Any, ...]:
    """It adds the tensors that it meets to `operands`."""
    if type(x) in _PLAIN:
        return type(x), x  # 1, 1.0 and True are equal, but promote a tensor differently
    if isinstance(x, list | tuple):
        return tuple([_key(each, operands) for each in x])
    if not _is_ordinary(x):
        raise _Odd
    operands.append(x)
    return _form(x)


def _is_ordinary(x: Any) -> bool:
    if type(x) is not FakeTensor or x.fake_device != _CPU or x.layout != torch.strided:
        return False
    return not (x.is_conj() or x.is_neg())


def _form(x: Any) -> _Form:
    return _Form(x.dtype, x.storage_offset(), x.shape, x.stride())


def _is_steady(target: Any) -> bool:
    """Attention counts as random, and so is free to follow `sdpa_kernel`."""
    return target.namespace == "aten" and not (target._schema.is_mutable or is_random(target))


def _outcome(result: Any, operands: list[Any]) -> _Outcome | None:
    if not _is_ordinary(result):
        return None
    storage, *others = (StorageWeakRef(x.untyped_storage()) for x in (result, *operands))
    match [i for i, other in enumerate(others) if other == storage]:
        case [] if not result.storage_offset():
            return _Outcome(_form(result), None, False)
        case [source]:
            return _Outcome(_form(result), source, result is operands[source])
    return None

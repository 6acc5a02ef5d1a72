"""All that a model's code can reach and change, noted so that it can be put back.

A copy of the model would not do: closures, wrappers and globals would still lead to the original.
"""

import gc
import sys
import sysconfig
import threading
from argparse import Namespace
from collections import OrderedDict, UserDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import _lru_cache_wrapper, cache, cached_property, partial, partialmethod
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np
import torch

from nnprec.frontends.torch.private import TorchDispatchMode, tree_leaves

_INSTALLED = sysconfig.get_path("purelib"), sysconfig.get_path("platlib")
_FRAMEWORKS = frozenset({"torch", "numpy", "nnprec", *sys.stdlib_module_names}) - {"__main__"}
_ATOMS = (str, bytes, int, float, complex, type(None), torch.dtype)
# The frameworks' own kinds of object in which a model may keep things.
_HOLDERS = (
    torch.nn.Module,
    SimpleNamespace,
    Namespace,
    cached_property,
    threading.local,
    UserDict,
    WeakKeyDictionary,
    WeakValueDictionary,
)
_STATE_VALUES = 2**16  # a larger NumPy array is taken for data, which a model only reads
_UNSET = object()

_Contents = dict[Any, Any]  # what a holder has, by key or position


class UserState:
    """A library's own registries may fill as it runs, so they are put back only to drop tensors."""

    def __init__(self, root: object) -> None:
        self.tensors: dict[int, tuple[Any, Any]] = {}  # by id: each with the values that it had
        self._holders: list[tuple[Callable[[], _Contents], Callable[[_Contents], None], bool]] = []
        self._caches: list[Any] = []
        self._arrays: list[Any] = []
        self._written: dict[int, tuple[Any, Any]] = {}  # by address: a storage, and its bytes
        hooks = torch.nn.modules.module
        self._walk([root, hooks._global_forward_hooks, hooks._global_forward_pre_hooks])

    def note(self) -> None:
        """Notes what `restore` goes back to."""
        self._saved = [read() for read, _, _ in self._holders]
        self._misses = [function.cache_info().misses for function in self._caches]
        self._copies = [array.copy() for array in self._arrays]
        self._flags = [tensor.requires_grad for tensor, _ in self.tensors.values()]
        self._addresses = {_address(values) for _, values in self.tensors.values()}

    def restore(self) -> None:
        for (read, write, own), saved in zip(self._holders, self._saved, strict=True):
            now = read()
            changed = [x for key, x in now.items() if saved.get(key, _UNSET) is not x]
            if (changed or len(now) != len(saved)) and (own or _has_tensors(changed)):
                write(saved)
        for function, misses in zip(self._caches, self._misses, strict=True):
            if function.cache_info().misses != misses:
                function.cache_clear()
        for storage, before in self._written.values():
            storage.copy_(before)
        self._written.clear()
        for array, before in zip(self._arrays, self._copies, strict=True):
            np.copyto(array, before)
        for (tensor, values), flag in zip(self.tensors.values(), self._flags, strict=True):
            if not _is_same(tensor, values):
                tensor.data = values
            if tensor.requires_grad != flag:
                tensor.requires_grad_(flag)

    def lasting(self, tensor: Any) -> Any:
        """A tensor that will have this one's present values after `restore`."""
        if not _is_plain(tensor):
            return tensor
        if _address(tensor) in self._written:
            return tensor.detach().clone()
        _, before = self.tensors.get(id(tensor), (tensor, tensor))
        return tensor if _is_same(tensor, before) else tensor.detach()

    @contextmanager
    def without_gradients(self) -> Iterator[None]:
        """A backward pass would add to the `.grad` of any of the user's tensors that it reaches."""
        leaves = [x for x, _ in self.tensors.values() if x.is_leaf and x.requires_grad]
        before = [x.grad for x in leaves]
        try:
            for x in leaves:
                x.grad = None
            yield
        finally:
            for x, gradient in zip(leaves, before, strict=True):
                x.grad = gradient

    def undoing_writes(self) -> Any:
        """A context in which writes to the user's tensors are noted for `restore`."""
        return _BeforeWrites(self._save)

    def _save(self, tensor: Any) -> None:
        at = _address(tensor) if _is_plain(tensor) else None
        if at in self._addresses and at not in self._written:
            self._written[at] = tensor.untyped_storage(), tensor.untyped_storage().clone()

    def _walk(self, roots: Sequence[object]) -> None:
        """The user's own objects go first, so that one that a library shares counts as theirs."""
        seen: dict[int, object] = {}
        own, libraries = [*roots], list[object]()
        while own or libraries:
            is_own = bool(own)
            x = (own or libraries).pop()
            if isinstance(x, _ATOMS) or id(x) in seen:
                continue
            seen[id(x)] = x
            if isinstance(x, type | FunctionType):
                is_own = not _is_library(_home(x))
            elif not isinstance(x, torch.nn.Module) and not _is_framework(type(x).__module__):
                is_own = is_own and not _is_library(type(x).__module__)
            (own if is_own else libraries).extend(self._note(x, is_own))

    def _note(self, x: Any, own: bool) -> Iterable[object]:
        """Notes what it holds, and gives all that it leads to."""
        match x:
            case torch.Tensor():
                if _is_plain(x):
                    self.tensors[id(x)] = x, x.data
                return (vars(x),)
            case np.ndarray():
                if own and x.flags.writeable and x.size <= _STATE_VALUES:
                    self._arrays.append(x)
                return ()
            case dict():
                held = self._hold(lambda: dict(dict.items(x)), partial(_refill_dict, x), own)
                return getattr(x, "__dict__", None), *held
            case list() | deque() | set():
                held = self._hold(lambda: dict(enumerate(x)), partial(_refill, x), own)
                return getattr(x, "__dict__", None), *held
            case tuple() | frozenset():
                return x
            case CellType():
                return self._attributes(x, ["cell_contents"], own)
            case FunctionType():
                return self._of_function(x, own)
            case MethodType():
                return x.__func__, x.__self__
            case partial() | partialmethod():
                return x.func, x.args, x.keywords
            case staticmethod() | classmethod():
                return (x.__func__,)
            case property():
                return (x.fget,)
            case _lru_cache_wrapper():
                self._caches.append(x)
                return x.__wrapped__, *(_cached_results(x) if own else ())
            case type() if not _is_framework(x.__module__):
                held = self._hold(lambda: dict(vars(x)), partial(_reset_class, x), own)
                return *x.__bases__, *held
            case type() | ModuleType():
                return ()
        if _is_framework(type(x).__module__) and not isinstance(x, _HOLDERS):
            return ()  # a logger or a thread leads to all of the program
        slots = [name for kind in type(x).__mro__ for name in vars(kind).get("__slots__", ())]
        # `getattr` would run an object's own `__getattr__`, which may raise anything.
        dicts = [vars(x)] if isinstance(x, threading.local) else _read(x, ["__dict__"]).values()
        return type(x), *dicts, *self._attributes(x, slots, own)

    def _of_function(self, function: FunctionType, own: bool) -> Iterator[object]:
        yield from (function.__closure__, function.__defaults__, function.__kwdefaults__)
        yield vars(function)
        if _is_framework(_home(function)):
            return
        names = _names_in(function.__code__)
        scopes = [function.__globals__]
        if own:  # and those that it imports itself
            imported = (sys.modules[x] for x in names & sys.modules.keys() if not _is_framework(x))
            scopes += [vars(module) for module in imported if isinstance(module, ModuleType)]
        for scope in scopes:  # `tables.get(n)` reads a global, and then one of that module's
            read = partial(_named, scope, names)
            for x in self._hold(read, partial(_reset_names, scope, names), own):
                if not own:  # all that a library's names lead to would be most of the library
                    is_near = isinstance(x, FunctionType) and x.__globals__ is scope
                    if is_near or isinstance(x, _lru_cache_wrapper | dict | list):
                        yield x
                elif not isinstance(x, ModuleType):
                    yield x
                elif not _is_framework(x.__name__) and all(vars(x) is not s for s in scopes):
                    scopes.append(vars(x))

    def _attributes(self, x: object, names: Sequence[str], own: bool) -> Iterable[object]:
        if not names:
            return ()
        return self._hold(partial(_read, x, names), partial(_write, x, names), own)

    def _hold(
        self, read: Callable[[], _Contents], write: Callable[[_Contents], None], own: bool
    ) -> Iterable[object]:
        self._holders.append((read, write, own))
        return read().values()


class _BeforeWrites(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, see: Callable[[Any], None]) -> None:
        super().__init__()
        self._see = see

    def __torch_dispatch__(
        self, operator: Any, _: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        for position, name in _written_arguments(operator):
            target = args[position] if position < len(args) else kwargs.get(name)
            for tensor in filter(torch.is_tensor, tree_leaves(target)):
                self._see(tensor)
        return operator(*args, **kwargs)


@cache
def _written_arguments(operator: Any) -> list[tuple[int, str]]:
    """A batch norm writes to its running statistics, though its schema does not say so."""
    return [
        (position, each.name)
        for position, each in enumerate(operator._schema.arguments)
        if (each.alias_info and each.alias_info.is_write) or each.name.startswith("running_")
    ]


def _cached_results(function: Any) -> Iterator[object]:
    """Only the collector sees them. A cache of no fixed size has them in a table, by their keys."""
    for x in gc.get_referents(function):
        is_table = isinstance(x, dict) and len(x) == function.cache_info().currsize
        yield x if not is_table or function.cache_info().maxsize else tuple(x.values())


def _is_plain(x: Any) -> bool:
    """Whether it keeps its values in one storage of its own."""
    is_subclass = type(x) not in (torch.Tensor, torch.nn.Parameter)
    return not is_subclass and x.layout == torch.strided and not x.is_nested


def _has_tensors(values: Sequence[object]) -> bool:
    return any(map(torch.is_tensor, tree_leaves(values)))


def _address(tensor: Any) -> int:
    return int(tensor.untyped_storage()._cdata)


def _is_same(tensor: Any, values: Any) -> bool:
    return _address(tensor) == _address(values) and all(
        getattr(tensor, name) == getattr(values, name) for name in ("shape", "dtype")
    )


def _home(code: type | FunctionType) -> str:
    """The module that it was written in. A wrapper claims that of the function it wraps."""
    return str(code.__module__ if isinstance(code, type) else code.__globals__.get("__name__"))


def _is_framework(module: object) -> bool:
    """Code that keeps nothing of a model's."""
    return str(module).partition(".")[0] in _FRAMEWORKS


@cache
def _is_library(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return file.startswith(_INSTALLED)


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*inner)


def _named(scope: Mapping[str, Any], names: Iterable[str]) -> _Contents:
    return {name: scope[name] for name in names if name in scope}


def _reset_names(scope: _Contents, names: set[str], saved: _Contents) -> None:
    """A module that was imported meanwhile stays, since Python would not bind it again."""
    for name in names - saved.keys():
        if not isinstance(scope.get(name), ModuleType):
            scope.pop(name, None)
    scope.update(saved)


def _refill_dict(x: _Contents, saved: _Contents) -> None:
    kind: Any = OrderedDict if isinstance(x, OrderedDict) else dict  # a subclass may forbid this
    kind.clear(x)
    for key, value in saved.items():
        kind.__setitem__(x, key, value)


def _refill(x: Any, saved: _Contents) -> None:
    x.clear()
    (x.update if isinstance(x, set) else x.extend)(saved.values())


def _reset_class(kind: type, saved: _Contents) -> None:
    for name in vars(kind).keys() - saved.keys():
        delattr(kind, name)
    for name, value in saved.items():
        if vars(kind).get(name, _UNSET) is not value:
            setattr(kind, name, value)


def _read(x: object, names: Iterable[str]) -> _Contents:
    found = {}
    for name in names:
        try:
            found[name] = object.__getattribute__(x, name)
        except (AttributeError, ValueError):  # an empty slot, or an empty cell
            continue
    return found


def _write(x: object, names: Iterable[str], saved: _Contents) -> None:
    for name, value in _read(x, names).items():
        if name not in saved:
            object.__delattr__(x, name)
        elif saved[name] is not value:
            object.__setattr__(x, name, saved[name])

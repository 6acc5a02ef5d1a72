"""Reads a `torch.optim` optimiser's settings, as the keys of `train.optimizer`."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch

from nnprec.errors import UserError, counted
from nnprec.frontends.torch.private import has_step_hooks

_PLACE = "optimizer"
_TYPES = {torch.optim.SGD: "sgd", torch.optim.Adam: "adam", torch.optim.AdamW: "adamw"}
_FOLLOWED = ("lr", "momentum", "nesterov", "betas", "eps", "weight_decay", "fused")
_OF_NO_ACCOUNT = ("foreach", "differentiable", "decoupled_weight_decay")  # the last is in the type


class TorchOptimizer:
    def __init__(self, optimizer: Any, has_rate: bool) -> None:
        """`has_rate` says that an option gives the learning rate."""
        if type(optimizer) not in _TYPES:  # a subclass may step in any way
            cause = f"{type(optimizer).__name__} is not an optimiser that nnprec follows"
            raise UserError(
                cause, place=_PLACE, hint="it follows torch.optim's SGD, Adam and AdamW"
            )
        if has_step_hooks(optimizer):
            raise UserError("nnprec cannot follow the hooks on its step", place=_PLACE)
        self._optimizer, self._groups = optimizer, optimizer.param_groups
        self._settings = [*map(self._read, self._groups)]
        if has_rate:  # the groups keep their proportions, which a warm-up from 0 would hide
            for settings, group in zip(self._settings, self._groups, strict=True):
                settings["lr"] = _plain(group.get("initial_lr", group["lr"]))
        types = {self._type(group) for group in self._groups}
        if len(types) > 1:
            raise UserError("only some of its groups decouple their weight decay", place=_PLACE)
        self.keys = {"type": types.pop(), **self._settings[0]}
        self._is_scheduled = not has_rate and "initial_lr" in self._groups[0]
        if self._is_scheduled and not any(each["lr"] for each in self._settings):
            hint = "give learning_rate=, such as the schedule's highest"
            raise UserError("its scheduler has the learning rate at 0", place=_PLACE, hint=hint)

    def _type(self, group: Mapping[str, Any]) -> str:
        return "adamw" if group.get("decoupled_weight_decay") else _TYPES[type(self._optimizer)]

    def _read(self, group: Mapping[str, Any]) -> dict[str, Any]:
        """Keys that the class does not have are a scheduler's, or the user's own notes."""
        for key in self._optimizer.defaults:
            if key not in (*_FOLLOWED, *_OF_NO_ACCOUNT) and group[key]:
                raise UserError(f"nnprec does not follow {key}={group[key]}", place=_PLACE)
        return {key: _plain(group[key]) for key in _FOLLOWED if key in self._optimizer.defaults}

    def by_parameter(self, module: object, trained: Collection[str]) -> dict[str, Any]:
        """The keys `parameters` and `groups`. Only those among the `trained` have a gradient."""
        if not isinstance(module, torch.nn.Module):
            if len(self._groups) > 1:
                cause = "its groups can be read only if the model is given as the module itself"
                raise UserError(cause, place=_PLACE, hint="or write them under `optimizer.groups`")
            return {}
        name_of = {id(x): name for name, x in module.named_parameters()}
        held = [[id(x) for x in group["params"]] for group in self._groups]
        if strangers := sum(x not in name_of for group in held for x in group):
            cause = f"it holds {counted(strangers, 'parameter')} that the module does not have"
            hint = 'for wider copies, give it the module\'s own, with master_weights="float32"'
            raise UserError(cause, place=_PLACE, hint=hint)
        names = [[name_of[x] for x in group if name_of[x] in trained] for group in held]
        if not any(names):
            raise UserError("the loss depends on none of its parameters", place=_PLACE)
        first = self._settings[0]
        groups = [
            {"parameters": own, **{key: x for key, x in settings.items() if x != first[key]}}
            for own, settings in zip(names, self._settings, strict=True)
            if own and settings != first
        ]
        return {"parameters": [name for own in names for name in own], "groups": groups}

    def notes(self, module: object) -> Iterator[str]:
        if not isinstance(module, torch.nn.Module):
            yield "The optimiser's own parameters were not read, since the model is given by name."
        if self._is_scheduled:
            now, initial = (_plain(self._groups[0][key]) for key in ("lr", "initial_lr"))
            yield (
                f"The learning rate stays at {now:g}, where a scheduler has it now, and its "
                f"initial_lr is {initial:g}. learning_rate= asks about another."
            )
        if any(self._optimizer.state.values()):
            yield "The optimiser starts afresh: the state that it has was not read."


def _plain(value: Any) -> Any:
    """A rate or a beta may be a tensor, and a flag None."""
    if isinstance(value, tuple | list):
        return [*map(_plain, value)]
    return value.item() if torch.is_tensor(value) else False if value is None else value

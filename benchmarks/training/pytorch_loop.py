"""A training loop in plain PyTorch, as its users write one. It shares no code with nnprec."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import torch

Tensors = dict[str, torch.Tensor]
Loss = Callable[[Any, Any], torch.Tensor]  # of a module and a batch

_OPTIMIZERS = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}
_SETTINGS = ("lr", "momentum", "nesterov", "betas", "eps", "weight_decay", "fused")


@dataclass
class RealRun:
    start: Tensors
    weights: Tensors  # as the optimiser holds them
    moved: Tensors  # whether any step changed each
    average: Tensors = field(default_factory=dict)
    gradient: Tensors = field(default_factory=dict)  # the last step's, with no loss scale
    overflows: int = 0  # steps with a gradient that was not finite
    scale: float = 1.0


def real_run(
    module: Any, loss: Loss, batches: Sequence[Any], dtype: str, keys: Mapping[str, Any]
) -> RealRun:
    """`keys` are as `--train` spells them. In float64 the formats among them are of no account."""
    autocast, exact = dtype.startswith("autocast-"), dtype == "float64"
    narrow = getattr(torch, dtype.removeprefix("autocast-"))
    given_weights = {name: x for name, x in module.named_parameters() if x.requires_grad}
    module = deepcopy(module).to(torch.float32 if autocast else narrow)
    own = {name: x for name, x in module.named_parameters() if x.requires_grad}

    def in_format(key: str, tensors: Tensors) -> Tensors:
        kind = None if exact or key not in keys else getattr(torch, keys[key])
        return {name: x.detach().to(kind or x.dtype, copy=True) for name, x in tensors.items()}

    held = in_format(
        "master_weights", given_weights if "master_weights" in keys and not exact else own
    )
    settings = {key: keys[key] for key in _SETTINGS if key in keys}
    optimizer = _OPTIMIZERS[keys["optimizer"]](held.values(), **settings)
    moved = {name: torch.zeros_like(x, dtype=torch.bool) for name, x in held.items()}
    run = RealRun(deepcopy(held), held, moved)
    run.average = in_format("ema.dtype", held) if "ema.decay" in keys else {}
    given, count = 1.0 if exact else keys.get("loss_scale", 1.0), keys.get("accumulate_steps", 1)
    scaler = torch.amp.GradScaler("cpu", enabled=given == "dynamic")
    factor = 1.0 if given == "dynamic" else float(given)

    for step in range(keys["steps"]):
        totals = {name: x.zero_() for name, x in in_format("gradient_dtype", own).items()}
        for turn in range(step * count, (step + 1) * count):
            module.zero_grad()
            with torch.autocast("cpu", narrow if autocast else None, enabled=autocast):
                value = loss(module, batches[turn % len(batches)])
            scaler.scale(value / count * factor).backward()
            for name, total in totals.items():
                total += own[name].grad.to(total.dtype)
        run.overflows += not all(x.isfinite().all() for x in totals.values())
        for name, x in held.items():
            x.grad = totals[name].to(x.dtype) / factor
        scaler.unscale_(optimizer)
        run.gradient = {name: x.double() / factor for name, x in totals.items()}
        if "max_grad_norm" in keys:
            torch.nn.utils.clip_grad_norm_(held.values(), keys["max_grad_norm"])
        before = {name: x.clone() for name, x in held.items()}
        run.scale = factor * scaler.get_scale()
        scaler.step(optimizer)
        scaler.update()
        for name, x in held.items():
            moved[name] |= x != before[name]
            own[name].data.copy_(x)
        for name, average in run.average.items():
            decay = keys["ema.decay"]
            if keys.get("ema.update") == "mul_add":
                average.mul_(decay).add_(held[name], alpha=1 - decay)
            else:
                average.lerp_(held[name].to(average.dtype), 1 - decay)
    return run


def with_options(dtype: str, keys: Mapping[str, Any], options: Sequence[str]) -> tuple[str, Any]:
    """After a finding's remedy."""
    for option in options:
        flag, value = option.split()
        if flag == "--dtype":
            dtype = value
        elif flag == "--train":
            keys = {**keys, value.partition("=")[0]: value.partition("=")[2]}
        else:
            keys = {**keys, flag.removeprefix("--").replace("-", "_"): value}
    return dtype, keys

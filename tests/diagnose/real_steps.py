"""Judges what nnprec says of a planted hazard, against the same step in real PyTorch."""

import linecache
import re
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only

import nnprec

HARMED = 0.1  # a gradient's relative error


def normal(rows, scale=1.0):
    generator = torch.Generator().manual_seed(0)
    x, y = (torch.randn(rows, width, generator=generator) for width in (16, 4))
    return {"x": scale * x, "y": y}


class Regression(nn.Module):
    def __init__(self, part):
        super().__init__()
        self.stem, self.part, self.head = nn.Linear(16, 16), part, nn.Linear(16, 4)

    def forward(self, x, y):
        return F.mse_loss(self.head(self.part(self.stem(x))).float(), y.float())


def regression(part):
    return lambda: Regression(part())


@dataclass(frozen=True)
class Planted:
    model: Callable[[], nn.Module]  # which gives its own loss
    twin: Callable[[], nn.Module]
    dtype: str
    codes: tuple[str, ...]  # any of which is a right cause
    module: str = "part"
    data: dict = field(default_factory=lambda: normal(64))
    scale: float = 1.0
    twin_scale: float = 1.0


@dataclass(frozen=True)
class Outcome:
    finding: object  # the first, if it is more than a note
    real_error: float  # of the worst gradient
    remedied_error: float | None
    faults: list[str]  # what was wrong, if anything


def built(factory, seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return factory()


def checked(case, factory, scale, seed=0):
    return nnprec.check(
        built(factory, seed),
        data=case.data,
        dtype=case.dtype,
        device="cpu",
        gradients=True,
        train={"loss_scale": scale},
        budget={"min_cosine": 0.99},
    )


def judged(case, seed=0):
    verdict, twin = checked(case, case.model, case.scale, seed), None
    (run,) = verdict.runs
    finding = next((each for each in run.findings if each.severity != "info"), None)
    before, after = real_error(case, case.model, case.scale, seed=seed), None
    faults = [] if before > HARMED else ["PyTorch is not harmed"]
    if finding is None:
        return Outcome(None, before, None, [*faults, "no finding"])

    layer = next(each for each in run.layers if each.name == finding.layer)
    if finding.code not in case.codes:
        faults.append(f"the cause is given as {finding.code}")
    if layer.module != case.module and not layer.module.startswith(f"{case.module}."):
        faults.append(f"the module is given as '{layer.module}'")
    if not (_is_planted(layer.line) and Path(layer.line).name in finding.message):
        faults.append(f"the line is given as '{layer.line}'")
    if before == float("inf") and (verdict.passed or finding.severity != "error"):
        faults.append("a NaN is no error")

    trial = finding.trial
    if trial and trial.settings and (not case.module or "storage" in trial.settings[-1]):
        # It edits a line, as the twin has done: to compute in float32, or to drop a cast.
        after = real_error(case, case.twin, case.twin_scale, seed=seed)
        if Path(layer.line).name not in finding.remedy:
            faults.append("the remedy names no line")
    elif trial:
        after = real_error(case, case.model, trial.loss_scale or case.scale, trial.settings, seed)
    elif real_error(case, case.model, 1.0, ["layers.*=float64"], seed) == float("inf"):
        after = real_error(case, case.twin, case.twin_scale, seed=seed)  # it has the advice in it
    if after is None or not after < min(HARMED, before / 3):
        faults.append("no remedy was tried" if after is None else "the remedy fails")

    twin = checked(case, case.twin, case.twin_scale, seed)
    if alarms := [x.code for x in twin.runs[0].findings if x.severity != "info"]:
        faults.append(f"the twin has {', '.join(alarms)}")
    if not twin.passed:
        faults.append("the twin fails")
    return Outcome(finding, before, after, faults)


def _is_planted(line):
    file, _, number = line.rpartition(":")
    return bool(file) and linecache.getline(file, int(number)).rstrip().endswith("# planted")


def real_error(case, factory, scale, settings=(), seed=0):
    """The worst gradient's against float64, with these settings written as a user would."""
    exact = _gradients(built(factory, seed), case.data, "float64", 1.0)
    found = _gradients(built(factory, seed), case.data, case.dtype, scale, settings)
    largest = max(float(x.norm()) for x in exact.values())
    errors = [
        (found[name] - true).norm() / true.norm()
        for name, true in exact.items()
        if not true.norm() < 1e-14 * largest  # which is 0 but for float64's own rounding
    ]
    return float(torch.stack(errors).nan_to_num(torch.inf, torch.inf).max())


def _gradients(model, data, dtype, scale, settings=()):
    narrow = getattr(torch, dtype.removeprefix("autocast-"))
    stored = torch.float32 if dtype.startswith("autocast") else narrow
    model.to(stored)
    for setting in settings:
        _widen(model, setting, stored)
    with torch.autocast("cpu", narrow) if stored != narrow else nullcontext():
        loss = model(**_cast(data, stored))
    (loss * scale).backward()
    trained = ((name, x) for name, x in model.named_parameters() if x.grad is not None)
    return {name: x.grad.double() / scale for name, x in trained}


def _widen(model, setting, stored):
    """Only a setting that names modules can be written."""
    globs, dtype = re.fullmatch(r"layers\.\{?(.*?)\}?=(\w+)", setting).groups()
    wide, done = getattr(torch, dtype), []
    for name, module in model.named_modules():
        inside = any(name.startswith(f"{outer}.") or not outer for outer in done)
        if not inside and any(fnmatch(name, glob) for glob in globs.split(",")):
            module.to(wide).forward = _in_type(module.forward, wide, stored)
            done.append(name)


def _in_type(forward, wide, stored):
    def widened(*args, **kwargs):
        with torch.autocast("cpu", enabled=False):
            result = forward(*_cast(args, wide), **_cast(kwargs, wide))
        is_loss = isinstance(result, torch.Tensor) and not result.ndim
        return result if is_loss else _cast(result, stored)

    return widened


def _cast(values, dtype):
    return tree_map_only(
        torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, values
    )

"""The process's settings while a model's code runs. The caller's own come back afterwards."""

import io
import logging
import random
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from threading import RLock
from typing import Any

import numpy as np
import torch

TURN = RLock()  # held while a model is borrowed, or PyTorch's global state is changed


@contextmanager
def inference(device: Any = "cpu") -> Iterator[None]:
    """No gradients and no autocast, whatever block the caller is in. Random draws are undone."""
    with TURN, ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        for kind in ("cpu", "cuda"):
            stack.enter_context(torch.autocast(kind, enabled=False))
        kind = torch.device(device).type
        devices = [] if kind == "cpu" else [device]
        stack.enter_context(torch.random.fork_rng(devices, device_type=kind if devices else "cuda"))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        yield


@contextmanager
def unfused() -> Iterator[None]:
    """nn.Transformer's layers would hide their kernels in one operator, which drops padding."""
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


@contextmanager
def unvalidated() -> Iterator[None]:
    """A distribution checks its arguments' values, which a trace does not have."""
    kind = torch.distributions.Distribution
    before = kind._validate_args
    kind.set_default_validate_args(False)
    try:
        yield
    finally:
        kind.set_default_validate_args(before)


def uncompiled() -> Any:
    """A context in which `torch.compile` runs the code that it was given."""
    return torch.compiler.set_stance("force_eager")


@contextmanager
def full_float32() -> Iterator[None]:
    """A program may have allowed tf32 or bfloat16 inside a CPU's float32 products."""
    library = torch.backends.mkldnn
    every = library.matmul, library.conv, library.rnn
    switches = [switch for switch in every if switch.fp32_precision not in ("none", "ieee")]
    before = [switch.fp32_precision for switch in switches]
    try:
        for switch in switches:
            switch.fp32_precision = "ieee"
        yield
    finally:
        for switch, precision in zip(switches, before, strict=True):
            switch.fp32_precision = precision


@contextmanager
def quiet() -> Iterator[None]:
    """A failing export prints its whole graph, and a model's prints would show fake tensors."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        sink = io.StringIO()
        with warnings.catch_warnings(action="ignore"), redirect_stdout(sink), redirect_stderr(sink):
            yield
    finally:
        logging.disable(before)

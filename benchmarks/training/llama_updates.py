"""`python -m benchmarks.training.llama_updates`: `train` on a small Llama, against real PyTorch.

It compares the weights that never move in 20 steps of AdamW, module by module, and tries the ends
of the range of safe loss scales.
"""

from typing import Any, NamedTuple

import torch
import transformers

import nnprec
from benchmarks.training.pytorch_loop import RealRun, real_run

BATCH, BATCHES = 4, 5
TOKENS = torch.randint(256, (BATCH * BATCHES, 32), generator=torch.Generator().manual_seed(0))
RATES = 1e-3, 1e-4, 2e-5, 3e-6
FLOAT16_EPS = 1e-4  # the default is 0 in float16, and every weight then becomes NaN


def llama(layers: int = 2, width: int = 64) -> Any:
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return transformers.LlamaForCausalLM(config).train()


def _simulated(model: Any, dtype: str, keys: dict[str, Any]) -> Any:
    keys = {**keys, "batch_size": BATCH}
    data = {"input_ids": TOKENS}
    return nnprec.train(model, data=data, dtype=dtype, device="cpu", train=keys).runs[0]


def _real(model: Any, dtype: str, keys: dict[str, Any]) -> RealRun:
    return real_run(model, lambda m, x: m(x, labels=x).loss, TOKENS.split(BATCH), dtype, keys)


def never_moved(
    model: Any, dtype: str, rate: float, steps: int = 20
) -> dict[str, tuple[float, float]]:
    """By module: ours, and PyTorch's."""
    keys = {"optimizer": "adamw", "lr": rate, "steps": steps}
    if dtype == "float16":
        keys["eps"] = FLOAT16_EPS
    moved = _real(model, dtype, keys).moved
    return {
        x.name: (x.never_moved, 1 - float(moved[f"{x.name}.weight"].double().mean()))
        for x in _simulated(model, dtype, keys).layers
    }


class Ends(NamedTuple):
    """What real PyTorch does at the ends of a `loss_scale_range`."""

    low: float
    high: float
    overflows: tuple[int, int, int]  # steps, at the low end, the high end and four times that
    lost_digits: float  # of the worst gradient at the low end, against the high end


def ends(model: Any, dtype: str, steps: int = 10) -> Ends:
    keys = {"optimizer": "adamw", "lr": 1e-4, "steps": steps, "master_weights": "float32"}
    low, high = _simulated(model, dtype, {**keys, "loss_scale": "dynamic"}).loss_scale_range
    a, b, c = (
        _real(model, dtype, {**keys, "loss_scale": x}).overflows for x in (low, high, 4 * high)
    )
    true = _real(model, "float64", {**keys, "steps": 1}).gradient
    at_low, at_high = (
        _real(model, dtype, {**keys, "steps": 1, "loss_scale": x}).gradient for x in (low, high)
    )
    growth = max((at_low[x] - true[x]).norm() / (at_high[x] - true[x]).norm() for x in true)
    return Ends(low, high, (a, b, c), float(torch.log10(growth)))


if __name__ == "__main__":
    print("dtype     rate    never moved  largest gap, in points")
    for dtype in ("bfloat16", "float16"):
        for rate in RATES:
            found = never_moved(llama(), dtype, rate)
            shares = [real for _, real in found.values()]
            gap, name = max((abs(ours - real), name) for name, (ours, real) in found.items())
            span = f"{min(shares):.0%} to {max(shares):.0%}"
            print(f"{dtype:9} {rate:<7g} {span:12} {100 * gap:.2f}  {name}", flush=True)
    for dtype in ("float16", "autocast-float16", "bfloat16"):
        for layers in (2, 6):
            print(f"{dtype}, {layers} blocks: {ends(llama(layers), dtype)}", flush=True)

"""The digits of gradients against PyTorch's, on eleven small models and under recipes.

Usage: python -m benchmarks.gradients [--seeds N] [--dtype A,B] [--recipes] [NAME ...]

It exits 1 if a goal is missed. It needs transformers and peft, and for the recipes torchao and
bitsandbytes. The models in `ON_REQUEST` run only if they are named.
"""

import argparse
import copy
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
import transformers
from torch import nn

import nnprec
from tests.differential import steps
from tests.differential.steps import Case, Score

DTYPES = "float16", "bfloat16", "autocast-float16", "autocast-bfloat16"

_TEXT = (
    "The ferry left the harbour before the fog had lifted, and nobody on the quay could say when "
    "it would be back. Add the flour slowly, or the sauce will turn lumpy. Interest rates rose "
    "again in the third quarter of the year. She tuned the cello twice and then began to play. "
    "The children built a dam of stones across the stream, and it held until evening."
)


def pretrained(repository: str) -> Case:
    ids = transformers.AutoTokenizer.from_pretrained(repository)(_TEXT, return_tensors="pt")
    tokens = ids["input_ids"][0, :64].reshape(2, 32)
    module = transformers.AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32)
    module.config.use_cache = False
    return Case(module, {"input_ids": tokens, "labels": tokens})


ON_REQUEST = {
    "t5-few": partial(steps.t5, 4, 24),
    "resnet-few": partial(steps.resnet, 8, 32),
    "distilgpt2": partial(pretrained, "distilbert/distilgpt2"),
    "smollm2": partial(pretrained, "HuggingFaceTB/SmolLM2-135M-Instruct"),
}


def _linears(module: nn.Module) -> Iterator[tuple[str, nn.Linear]]:
    """Those that a recipe narrows: all but a language model's head, and its adapters."""
    for name, each in [*module.named_modules()]:
        if isinstance(each, nn.Linear) and not name.endswith("lm_head") and "lora_" not in name:
            yield name, each


def in_float8(recipe: str, module: nn.Module) -> None:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = replace(Float8LinearConfig.from_recipe_name(recipe), emulate=True)
    names = dict(_linears(module))
    convert_to_float8_training(module, module_filter_fn=lambda _, x: x in names, config=config)


def in_nf4(module: nn.Module) -> None:
    """As QLoRA's products see the frozen weights."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    for _, linear in _linears(module):
        if not linear.weight.requires_grad:
            codes = quantize_4bit(linear.weight.data, blocksize=64, quant_type="nf4")
            linear.weight.data = dequantize_4bit(*codes)


# By recipe: what its library does to a module, and the models that it is tried on.
RECIPES: dict[str, tuple[Callable[[nn.Module], None], tuple[str, ...]]] = {
    "fp8": (partial(in_float8, "tensorwise"), ("llama", "bert", "lora")),
    "fp8-dynamic": (partial(in_float8, "rowwise"), ("llama", "bert", "lora")),
    "nf4": (in_nf4, ("lora",)),
}


def recipe_score(case: Case, recipe: str, seed: int) -> Score:
    converted = case._replace(module=copy.deepcopy(case.module))
    RECIPES[recipe][0](converted.module)
    theirs = steps.gradients(converted, "bfloat16", seed)
    options = {"dtype": recipe, "device": "cpu", "gradients": True, "seed": seed}
    (run,) = nnprec.analyze(case.module, data=case.data, **options).runs
    return Score.of(run, theirs, steps.true_gradients(case, seed))


def _cell(score: Score | None, predicted: bool) -> str:
    if score is None:
        return "PyTorch cannot run it"
    figures = f"{np.median(score.theirs):.2f}: {score.median_gap:.3f}, {score.within:.0%}"
    figures += f", {score.median_predicted_gap:.3f}" if predicted else ""
    return f"**{figures}**" if score.misses(predicted) else figures


def _row(label: str, columns: dict[str, list[Score]], predicted: bool = True) -> list[str]:
    """Prints it, and returns its misses."""
    joined = {name: Score.joined(own) for name, own in columns.items() if own}
    cells = (_cell(joined.get(name), predicted) for name in columns)
    inside = [x for own in joined.values() for x in own.inside]
    covered = f" {np.mean(inside):.0%} |" if predicted and inside else ""
    print(f"| {label} | {' | '.join(cells)} |{covered}", flush=True)
    return [f"{label}, {name}: {x}" for name, own in joined.items() for x in own.misses(predicted)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--dtype", default=",".join(DTYPES))
    parser.add_argument("--recipes", action="store_true")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    models, seeds = steps.MODELS | ON_REQUEST, range(1, options.seeds + 1)
    misses: list[str] = []
    print("PyTorch's digits: the median gap, the part within 0.3, and the prediction's median gap")
    if options.recipes:
        for recipe, (_, names) in RECIPES.items():
            for name in options.names or names:
                each = [recipe_score(steps.built(models[name], i), recipe, i) for i in seeds]
                # A forward pass that keeps under a digit, as in nf4, has no prediction.
                misses += _row(f"{name} in {recipe}", {recipe: each}, predicted=False)
    else:
        dtypes = options.dtype.split(",")
        print(f"| Model | {' | '.join(dtypes)} | Inside the interval |")
        for name in options.names or steps.MODELS:
            rows = [steps.scores(steps.built(models[name], i), dtypes, i) for i in seeds]
            misses += _row(name, {x: [row[x] for row in rows if x in row] for x in dtypes})
    print(*misses, sep="\n")
    return int(bool(misses))


if __name__ == "__main__":
    sys.exit(main())

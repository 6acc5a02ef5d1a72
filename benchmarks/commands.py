"""Whole commands on real models, in CPU time on one thread, without loading libraries or models.

Alone: `python -m benchmarks.commands [analyze] [check] [resnet] [plan]`.
"""

import copy
import pydoc_data.topics
import sys
import time
from collections.abc import Callable, Iterator
from functools import cache, partial

import numpy as np
import torch
import transformers

import nnprec
from benchmarks.models import fetch, trained_resnet18
from benchmarks.passes import threads
from benchmarks.timing import Row

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LINEAR_BITS = 7.5  # on average in the linear layers, between the two narrow candidates
IMAGES = 256


def cpu_seconds(work: Callable[[], object], repeats: int = 3) -> float:
    found = []
    for _ in range(repeats):
        start = time.process_time()
        work()
        found.append(time.process_time() - start)
    return min(found)


def after_loading(command: Callable, *arguments: object, **options: object) -> tuple[float, object]:
    """From the first report of progress, which comes once the model is loaded."""
    starts = []
    result = command(*arguments, progress=lambda *_: starts.append(time.process_time()), **options)
    return time.process_time() - starts[0], result


def best_of_two(command: Callable, *arguments: object, **options: object) -> tuple[float, object]:
    """The first may compile kernels."""
    runs = [after_loading(command, *arguments, **options) for _ in range(2)]
    return min(runs, key=lambda run: run[0])


@cache
def language_model() -> tuple[torch.nn.Module, np.ndarray, np.ndarray]:
    """With 4 x 64 tokens of English from Python's own help, and 16 x 64 others."""
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32).eval()
    text = " ".join(pydoc_data.topics.topics["types"].split()[:2000])
    ids = np.array(transformers.AutoTokenizer.from_pretrained(SMOL)(text)["input_ids"][: 20 * 64])
    return model, ids[:256].reshape(4, 64), ids[256:].reshape(16, 64)


@torch.inference_mode()
def logits(model: torch.nn.Module, ids: np.ndarray) -> torch.Tensor:
    return model(torch.from_numpy(ids), use_cache=False).logits


def language_rows(name: str, passes: int, **options: object) -> Iterator[Row]:
    model, ids, _ = language_model()
    one = cpu_seconds(lambda: logits(model, ids))
    data = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    for kind, source in (("ONNX", fetch("smollm2")[0]), ("hf:", f"hf:{SMOL}")):
        seconds, report = best_of_two(
            getattr(nnprec, name), source, data=data, dtype="bfloat16", **options
        )
        assert getattr(report, "passed", True)
        yield Row(f"{name} of SmolLM2, {kind}", seconds, "a PyTorch pass", one, 1 / passes)


def resnet_rows() -> Iterator[Row]:
    path, data = fetch("resnet18")
    (photographs,), module = np.load(data).values(), trained_resnet18().eval()
    images = np.stack([np.roll(photographs[i % 2], i, (1, 2)) for i in range(IMAGES)])
    with torch.inference_mode():
        one = cpu_seconds(lambda: [module(x) for x in torch.from_numpy(images).split(32)], 1)
    check = partial(after_loading, nnprec.check, path, data=images, dtype="float16", min_digits=2)
    check(samples=4)
    seconds, verdict = check()
    assert verdict.passed
    yield Row(f"check of ResNet-18, {IMAGES} images", seconds, "a PyTorch pass", one, 1 / 6)


def plan_rows() -> Iterator[Row]:
    """Both choose among no narrowing, fp8 and 4-bit weights, and are judged on unseen text."""
    import modelopt.torch.quantization as mtq

    model, ids, unseen = language_model()
    theirs, start = copy.deepcopy(model), time.process_time()
    mtq.auto_quantize(
        theirs,
        {"effective_bits": LINEAR_BITS},
        [mtq.FP8_DEFAULT_CFG, mtq.INT4_BLOCKWISE_WEIGHT_ONLY_CFG],
        [torch.from_numpy(ids)],
        lambda module, x: module(x, labels=x, use_cache=False),
        lambda output, _: output.loss,
        disabled_layers=["*lm_head*"],
    )
    peer = time.process_time() - start
    p, q = (logits(each, unseen).double().log_softmax(-1) for each in (model, theirs))
    their_kl, bits = float((p.exp() * (p - q)).sum(-1).mean()), bits_a_weight(theirs)

    source = f"hf:{SMOL}"
    options = {"data": {"input_ids": ids}, "dtype": "float16,fp8,w4a16", "max_bits": bits}
    seconds, planning = best_of_two(nnprec.plan, source, **options)
    gate = {"precision": planning, "budget": {"max_kl": 10}}
    (run,) = nnprec.check(source, data={"input_ids": unseen}, **gate).runs
    print(
        f"KL on unseen text: nnprec {run.output.kl_divergence:.3f} at "
        f"{planning.plan.bits_per_weight:.2f} bits, ModelOpt {their_kl:.3f} at {bits:.2f}"
    )
    yield Row("plan of SmolLM2, confirmed", seconds, "auto_quantize", peer, 2)


def bits_a_weight(model: torch.nn.Module) -> float:
    """As nnprec counts them: 16 for what is not narrowed, and a 16-bit scale for each block."""
    total = 16.0 * (count := sum(x.numel() for x in model.parameters()))
    for module in model.modules():
        if (quantiser := getattr(module, "weight_quantizer", None)) and quantiser.is_enabled:
            rows, terms = module.weight.shape
            narrow = rows * (4 * terms + 16 * -(-terms // 128))
            total += (narrow if quantiser.num_bits == 4 else 8 * rows * terms) - 16 * rows * terms
    return total / count


PARTS = {
    "analyze": partial(language_rows, "analyze", 12),
    "check": partial(language_rows, "check", 6, min_digits=1),
    "resnet": resnet_rows,
    "plan": plan_rows,
}


def rows(parts: list[str] | None = None) -> Iterator[Row]:
    with threads(1):
        for part in parts or PARTS:
            yield from PARTS[part]()


if __name__ == "__main__":
    for row in rows(sys.argv[1:]):
        print(row, flush=True)

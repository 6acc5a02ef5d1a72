"""Whole commands on real models, in CPU time on one thread. Loading has a row of its own.

Alone: `python -m benchmarks.commands [PART ...]`, with the names of `PARTS`.
"""

import copy
import os
import pydoc_data.topics
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil
import torch
import transformers

import nnprec
from benchmarks.large import llama_checkpoint
from benchmarks.models import fetch, trained_resnet18
from benchmarks.passes import threads
from benchmarks.timing import Row
from nnprec.engine.heap import tune_own_process

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LINEAR_BITS = 7.5  # on average in the linear layers, between the two narrow candidates
IMAGES = 256
GGUF_TYPES = "F16", "BF16", "Q8_0", "Q5_1", "Q5_0", "Q4_1", "IQ4_NL", "Q4_0"
STOP = """
import os, time
def stop(*_):
    print(time.process_time(), flush=True)
    os._exit(0)
"""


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
def language_model() -> torch.nn.Module:
    return transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32).eval()


def tokens(samples: int, length: int = 64) -> np.ndarray:
    """English, from Python's own help."""
    text = " ".join(pydoc_data.topics.topics["types"].split())
    ids = transformers.AutoTokenizer.from_pretrained(SMOL)(text)["input_ids"]
    return np.resize(ids, (samples, length))


@torch.inference_mode()
def logits(model: torch.nn.Module, ids: np.ndarray) -> torch.Tensor:
    return model(torch.from_numpy(ids), use_cache=False).logits


def on_tokens(command: str, ids: np.ndarray, **options: object) -> tuple[float, object]:
    warm_up()
    data = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    return after_loading(getattr(nnprec, command), f"hf:{SMOL}", data=data, **options)


@cache
def warm_up() -> None:
    """It may compile kernels."""
    nnprec.analyze(f"hf:{SMOL}", data={"input_ids": tokens(2)}, dtype="bfloat16")


def language_rows(command: str, shape: tuple[int, int], goal: int, **options) -> Iterator[Row]:
    ids, name = tokens(*shape), "{} of SmolLM2, {} x {} tokens".format(command, *shape)
    one = cpu_seconds(lambda: logits(language_model(), ids), 3 if ids.size <= 512 else 1)
    seconds, report = on_tokens(command, ids, **options)
    assert command != "check" or report.passed
    yield Row(name, seconds, "a PyTorch pass", one, 1 / goal)


def compare_rows() -> Iterator[Row]:
    (row,) = language_rows("compare", (32, 64), 16)
    yield row
    if shutil.which("llama-quantize"):
        yield Row(row.name, row.seconds, "llama.cpp's 8 files", llama_cpp_seconds(32), 1)


def llama_cpp_seconds(pieces: int) -> float:
    """To make a file of each type, and to judge it against the float32 one on 64-token pieces."""
    from benchmarks.checkpoints import TEXT, llama, opened, perplexity, scratch

    with scratch() as folder:
        wide, base, narrow = opened(SMOL, folder)[1], folder / "base", folder / "narrow.gguf"
        before = os.times()
        perplexity(wide, TEXT, pieces, base)
        for type in GGUF_TYPES:
            llama("quantize", wide, narrow, type, 1)
            perplexity(narrow, TEXT, pieces, base, "--kl-divergence")
        after = os.times()
    return sum(after[2:4]) - sum(before[2:4])  # of child processes


def checkpoint_rows() -> Iterator[Row]:
    """Its pass is scaled from models of no block and of one. It writes 13.5 GB of files."""

    def one_pass(blocks: int) -> float:
        config = transformers.LlamaConfig(num_hidden_layers=blocks)
        model = transformers.LlamaForCausalLM(config).eval()
        return cpu_seconds(lambda: logits(model, tokens(1, 256) % config.vocab_size), 2)

    warm_up()
    with TemporaryDirectory() as folder, watching_memory() as peaks:
        source, _, data = llama_checkpoint(Path(folder))
        seconds, verdict = after_loading(
            nnprec.check, source, data=data, dtype="bfloat16", min_digits=1
        )
    assert verdict.passed
    print("{:.1f} GB of its own, and {:.1f} GB with the mapped files".format(*peaks / 1e9))
    ends, first = one_pass(0), one_pass(1)
    name = "check of a 7B checkpoint, 256 tokens"
    yield Row(name, seconds, "a PyTorch pass", ends + 32 * (first - ends), 1 / 5)


@contextmanager
def watching_memory() -> Iterator[np.ndarray]:
    """The most bytes that are resident, without and with the pages that the system can drop."""
    peaks, done = np.zeros(2), threading.Event()

    def watch() -> None:
        while not done.wait(0.1):
            used = psutil.Process().memory_info()
            np.maximum(peaks, [used.rss - used.shared, used.rss], out=peaks)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield peaks
    finally:
        done.set()


def breaking_rows() -> Iterator[Row]:
    """In float16, with the norms' squares in float16 too, which overflow."""
    healthy, _ = on_tokens("analyze", tokens(8), dtype="float16")
    broken, report = on_tokens("analyze", tokens(8), dtype="float16", set={"storage": "float16"})
    assert report.runs[0].findings[0].trial
    yield Row("analyze of SmolLM2 where it breaks", broken, "where it does not", healthy, 1 / 1.5)


def loading_rows() -> Iterator[Row]:
    """Each in a process of its own, with its imports."""

    def seconds(code: str) -> float:
        command = [sys.executable, "-c", STOP + code]
        return min(float(subprocess.check_output(command)) for _ in range(2))

    data = {"input_ids": tokens(8).tolist(), "attention_mask": [[1] * 64] * 8}
    options = f"data={data}, dtype='bfloat16', progress=stop"
    start = "import nnprec.engine.heap; nnprec.engine.heap.tune_own_process()"
    ours = seconds(f"{start}; nnprec.analyze('hf:{SMOL}', {options})")
    load = f"transformers.AutoModelForCausalLM.from_pretrained('{SMOL}')"
    peer = seconds(f"import transformers; stop({load})")
    yield Row("Loading and tracing SmolLM2", ours, "from_pretrained", peer, 1 / 1.5)


class Recurrent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = torch.nn.GRU(3, 8, batch_first=True), torch.nn.Linear(8, 1)

    def forward(self, x):
        return self.head(self.cell(x)[0][:, -1])


def recurrent_rows() -> Iterator[Row]:
    """With its tracing, which grows with the steps. The goal is a time, and not a ratio."""
    torch.manual_seed(0)
    check = partial(nnprec.check, Recurrent(), dtype="float16", min_digits=1)
    check(data=torch.randn(32, 4, 3))
    for steps in (1000, 3000):
        seconds = cpu_seconds(partial(check, data=torch.randn(32, steps, 3)), 1)
        yield Row(f"check of a GRU, 32 x {steps:,} steps", seconds, "the goal", steps / 300, 1)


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

    model, (ids, unseen) = language_model(), np.split(tokens(20), [4])

    def auto_quantize(progress: Callable[[], None]) -> torch.nn.Module:
        own = copy.deepcopy(model)
        progress()
        mtq.auto_quantize(
            own,
            {"effective_bits": LINEAR_BITS},
            [mtq.FP8_DEFAULT_CFG, mtq.INT4_BLOCKWISE_WEIGHT_ONLY_CFG],
            [torch.from_numpy(ids)],
            lambda module, x: module(x, labels=x, use_cache=False),
            lambda output, _: output.loss,
            disabled_layers=["*lm_head*"],
        )
        return own

    peer, theirs = best_of_two(auto_quantize)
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
    "check": partial(language_rows, "check", (8, 64), 4, dtype="bfloat16", min_digits=1),
    "analyze": partial(language_rows, "analyze", (8, 64), 9, dtype="bfloat16"),
    "compare": compare_rows,
    "context": partial(language_rows, "check", (1, 4096), 4, dtype="bfloat16", min_digits=1),
    "checkpoint": checkpoint_rows,
    "breaking": breaking_rows,
    "loading": loading_rows,
    "recurrent": recurrent_rows,
    "resnet": resnet_rows,
    "plan": plan_rows,
}


def rows(parts: list[str] | None = None) -> Iterator[Row]:
    tune_own_process()  # as the command line does
    with threads(1):
        for part in parts or PARTS:
            yield from PARTS[part]()


if __name__ == "__main__":
    for row in rows(sys.argv[1:]):
        print(row, flush=True)

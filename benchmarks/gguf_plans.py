"""Holds `plan FILE.gguf` against llama.cpp's own mixes of the same size, by llama-perplexity.

python -m benchmarks.gguf_plans [MODEL ...] [--text FILE] [--judge FILE] [--only MIX,...]

It plans on `--text` and judges on `--judge`. A model's sizes share one importance and one set of
prices, which the command would make again for each. The goal is held in whole batches, where a
build with BLAS rounds no activations. The report's figure is for generation, so that is shown too.
"""

import argparse
import re
import statistics
import sys
import time
from pathlib import Path
from typing import NamedTuple

import nnprec
from benchmarks.checkpoints import GPT2, SMOLLM2, has_llama_cpp, llama, opened, scratch
from benchmarks.hardware.comparison import print_table
from nnprec.config.input import InputConfig
from nnprec.engine.executor import thread_count
from nnprec.frontends.torch.huggingface.gguf_file import GgufFile
from nnprec.questions.plan.llama_cpp.programs import MEASURED_IMPORTANCE
from nnprec.questions.plan.llama_cpp.search import FileSearch
from nnprec.questions.plan.llama_cpp.sizes import Sizes
from tests.frontends.torch.gguf_files import KINDS, tiny, write_gguf

DOCS = Path(__file__).parents[1] / "docs"
TEXT, JUDGE = DOCS / "findings.md", DOCS / "method.md"
TOKENS, PIECES = 128, 32  # that judge. llama-perplexity scores the second half of each.
GOAL = 0.5  # of the stock mix's KL divergence, in the geometric mean
# A batch of 8 is too small for BLAS. The kernels that then run may be slow, so fewer pieces judge.
GENERATING, GENERATING_PIECES = ("-ub", 8), 4
MODELS = {
    "smollm2": (SMOLLM2, ("IQ4_XS", "Q4_K_M", "Q5_K_M")),
    "gpt2": (GPT2, ("Q3_K_M", "Q4_K_M", "Q5_K_M")),
    # Nothing was tuned to these.
    "distilgpt2": ("distilbert/distilgpt2", ("Q3_K_M", "Q4_K_M", "Q5_K_M")),
    "smollm2-360m": ("HuggingFaceTB/SmolLM2-360M", ("IQ4_XS", "Q4_K_M", "Q5_K_M")),
}
# The kind of model, its width, the bits a weight, and how its file is written.
TINY = {
    "Llama, split": ("llama", 256, 4.6, {"per_part": 8}),
    "Llama, under any stock mix": ("tied", 256, 1.9, {}),
    "Qwen 3 in BF16": ("qwen3", 128, 6, {"type": "BF16"}),
    "Gemma 2 in F16": ("gemma2", 128, 6, {"type": "F16"}),
    "GPT-2, with its own head": ("untied gpt2", 256, 7, {}),
}
KL_GAP = 0.3  # llama-perplexity scores other tokens, and only the second half of each piece


class Row(NamedTuple):
    model: str
    mix: str
    reported_mix: str  # the stock mix that the report shows
    stock_bytes: int
    bytes: int
    stock: float  # with llama-imatrix's importance
    weighed: float  # the report's stock mix, whose importance covers the embedding too
    planned: float
    stock_generating: float
    planned_generating: float
    reported: float

    @property
    def cells(self):
        sizes = (f"{x / 1e6:.2f}" for x in (self.stock_bytes, self.bytes))
        return [self.model, self.mix, *sizes, *(f"{x:.4f}" for x in self[5:])]


def perplexity(path, text, base, *more, pieces=PIECES):
    """It writes `base` unless it is to judge by it, and then takes all the pieces there."""
    options = "-t", thread_count(), "-c", TOKENS, "-b", TOKENS, "--chunks", pieces
    return llama(
        "perplexity", "-m", path, "-f", text, "--kl-divergence-base", base, *options, *more
    )


def divergence(path, text, base, *more):
    """On a busy machine, llama-perplexity may exit before its last lines are printed."""
    for _ in range(20):
        said = perplexity(path, text, base, "--kl-divergence", *more)
        if found := re.search(r"Mean\s+KLD:\s*(\S+) ", said):
            return float(found[1])
    raise RuntimeError(f"llama-perplexity gave no KL divergence: {said[-500:]}")


def rows(name, text=TEXT, judge=JUDGE, only=()):
    model, mixes = MODELS[name]
    start = time.monotonic()

    def progress(stage, done=0, total=1):
        print(f"{time.monotonic() - start:4.0f} s: {stage} {done}/{total}", file=sys.stderr)

    with scratch() as folder:
        wide, base, stock = opened(model, folder)[1], folder / "base", folder / "theirs.gguf"
        perplexity(wide, judge, base)
        perplexity(wide, judge, short := folder / "short", pieces=GENERATING_PIECES)
        input = InputConfig.model_validate({"text": text})
        search = FileSearch(Sizes.of(GgufFile.opened(wide)), input, 0, folder, progress)
        for mix in (x for x in mixes if x in (only or mixes)):
            importance = "--imatrix", folder / MEASURED_IMPORTANCE
            llama("quantize", *importance, wide, stock, mix, thread_count())
            # Its header names that file by a longer path than a plan's does, so both mixes fit.
            found = search.plan(stock.stat().st_size)
            plan = found.plan.gguf
            progress(f"Judging. The report's stock mix is {plan.stock_name}")
            files = stock, folder / "stock.gguf", found.path
            row = Row(
                name,
                mix,
                plan.stock_name,
                stock.stat().st_size,
                found.path.stat().st_size,
                *(divergence(path, judge, base) for path in files),
                *(divergence(path, judge, short, *GENERATING) for path in (stock, found.path)),
                (plan.stock if plan.stock_wins else plan.mix).kl_divergence,
            )
            progress(" ".join(row.cells))
            yield row


def mean_ratio(found, own="planned", against="stock"):
    return statistics.geometric_mean(getattr(x, own) / getattr(x, against) for x in found)


def print_rows(found):
    titles = "Model, Mix, MB, Plan's MB, Stock, Weighed, Plan, Stock -ub 8, Plan -ub 8, Reported"
    print_table(titles.split(", "), [row.cells for row in found])
    for name in dict.fromkeys(x.model for x in found):
        own = [x for x in found if x.model == name]
        print(
            f"{name}: {mean_ratio(own):.2f} of the stock mix's KL divergence, "
            f"{mean_ratio(own, against='weighed'):.2f} of the weighed one's, and "
            f"{mean_ratio(own, 'planned_generating', 'stock_generating'):.2f} with -ub 8."
        )


def tiny_checks():
    """Each export is within its size, and loses in llama.cpp what the report says."""
    if not has_llama_cpp():
        return
    for name, (kind, width, bits, how) in TINY.items():
        with scratch() as folder:
            module = tiny(**KINDS[kind] | {"width": width})
            wide = write_gguf(module, folder / "a.gguf", **how)
            made, base = folder / "b.gguf", folder / "base"
            report = nnprec.plan(wide, text=TEXT, max_bits=bits, samples=12, export=made)
            perplexity(wide, TEXT, base)
            theirs, size = divergence(made, TEXT, base), made.stat().st_size
        found = report.plan.gguf
        ours = (found.stock if found.stock_wins else found.mix).kl_divergence
        most = report.max_bytes
        yield f"{name}, bytes", f"{size:,}", f"{most:,} at most", size <= most
        met = abs(ours - theirs) <= KL_GAP * theirs
        yield f"{name}, KL", f"{ours:.2e}", f"{theirs:.2e} ± {KL_GAP:.0%}", met


def checks():
    if not has_llama_cpp():
        return
    found = [row for name in ("smollm2", "gpt2", "distilgpt2") for row in rows(name)]
    for x in found:
        what = f"{x.model} at {x.mix}"
        yield f"{what}, stock mix in the report", x.reported_mix, x.mix, x.reported_mix == x.mix
        fits = x.bytes <= x.stock_bytes
        yield f"{what}, bytes", f"{x.bytes:,}", f"{x.stock_bytes:,} at most", fits
        yield f"{what}, KL", f"{x.planned:.4f}", f"{x.stock:.4f} at most", x.planned <= x.stock
    for what, part in (("SmolLM2 and GPT-2", found[:6]), ("DistilGPT2", found[6:])):
        ratio = mean_ratio(part)
        yield f"{what}, of the stock KL", f"{ratio:.2f}", f"{GOAL} at most", ratio <= GOAL


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=", ".join(MODELS))
    parser.add_argument("--text", type=Path, default=TEXT)
    parser.add_argument("--judge", type=Path, default=JUDGE)
    parser.add_argument("--only", type=lambda names: names.split(","), default=())
    given = vars(parser.parse_args())
    names = given.pop("models") or MODELS
    if has_llama_cpp():
        print_rows([row for name in names for row in rows(name, **given)])

"""Holds `hf:` models and modules against PyTorch really running in each dtype, on this CPU.

Usage: python -m benchmarks.real_models [NAME ...]. Exits with 1 if any run misses.

PyTorch gets each line by itself, with no padding, and shares no code with nnprec.

A KL divergence is a weighted sum of squared errors. A position at which the model is sure of itself
has next to no weight, and with n terms of any weight the sum scatters by sqrt(2 / n). So the inputs
have hundreds of classes in play, which a goal of 30% needs, and several independent samples.
"""

import copy
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import nnprec
from benchmarks.hardware.comparison import print_table
from benchmarks.models import SENTENCES, photographs
from nnprec.results import Run

DIGITS_GAP = 0.15
KL_GAP = 0.3  # of PyTorch's
WORKING_KL, WORKING_SHARE = 0.05, 0.1  # logits work up to that KL, and that share of a guess's
DTYPES = ("float16", "bfloat16", "autocast-float16", "autocast-bfloat16")
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
RATE = 16_000  # of sound, in Hz

Tensors = dict[str, torch.Tensor]
onednn = partial(torch.backends.mkldnn.flags, allow_tf32=None)


@dataclass(frozen=True)
class Case:
    source: Any  # what nnprec is given
    options: Mapping[str, Any]
    module: Callable[[torch.dtype], nn.Module]  # what PyTorch runs
    samples: list[Tensors]
    exact: torch.dtype = torch.float64


@dataclass(frozen=True)
class Agreement:
    """Of nnprec with PyTorch, in one dtype."""

    dtype: str
    digits: float
    real_digits: float
    kl: float
    real_kl: float
    false_alarms: list[str]

    @property
    def digits_met(self) -> bool:
        return abs(self.digits - self.real_digits) <= DIGITS_GAP

    @property
    def kl_met(self) -> bool:
        return self.kl == self.real_kl or abs(self.kl / self.real_kl - 1) <= KL_GAP


def pretrained(name: str, dtype: torch.dtype = torch.float32) -> nn.Module:
    """What a dtype means for `hf:`. Some modules and buffers stay in float32."""
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(name).architectures[0])
    return kind.from_pretrained(name, dtype=dtype)


def on_text(name: str, exact: torch.dtype = torch.float64, lines: list[str] = SENTENCES) -> Case:
    module, tokenizer = pretrained(name), transformers.AutoTokenizer.from_pretrained(name)
    samples = [{"input_ids": torch.tensor([tokenizer(x)["input_ids"]])} for x in lines]
    for sample in samples if module.config.is_encoder_decoder else ():
        shift = module.prepare_decoder_input_ids_from_labels
        sample["decoder_input_ids"] = shift(sample["input_ids"])
    return Case(f"hf:{name}", {"text": lines}, partial(pretrained, name), samples, exact)


def with_gaps(step: int) -> list[str]:
    """Each sentence several times, so that each word but the first is masked once.

    With first words masked too, a few positions carry most of the divergence.
    """
    return [
        " ".join(
            re.sub(r"\w+", "[MASK]", word) if i and i % step == first else word
            for i, word in enumerate(line.split())
        )
        for line in SENTENCES
        for first in range(step)
    ]


def one_by_one(data: Mapping[str, np.ndarray]) -> list[Tensors]:
    rows = zip(*(torch.from_numpy(x).split(1) for x in data.values()), strict=True)
    return [dict(zip(data, row, strict=True)) for row in rows]


def on_arrays(name: str, **data: np.ndarray) -> Case:
    return Case(f"hf:{name}", {"data": data}, partial(pretrained, name), one_by_one(data))


@torch.no_grad()
def on_doubtful_images(name: str, count: int) -> Case:
    """The parts of the photographs over which the model, in float32, spreads its guesses most."""
    parts, module = photographs(tiles=5), pretrained(name)
    logits = torch.cat([module(x).logits for x in torch.from_numpy(parts).split(5)])
    chosen = logits.softmax(-1).square().sum(-1).argsort()[:count]
    return on_arrays(name, pixel_values=parts[chosen])


def vowels(seconds: int, pitch: float) -> np.ndarray:
    """A voice's harmonics under two moving formants, in syllables, with a little noise."""
    t = np.arange(seconds * RATE) / RATE
    phase = 2 * np.pi * np.cumsum(pitch + 20 * np.sin(3 * t)) / RATE
    formants = 550 + 250 * np.sin(7 * t), 1500 + 600 * np.cos(5 * t)
    voice = sum(
        np.sin(k * phase) / (1 + ((pitch * k - f) / 100) ** 2)
        for k in range(1, 30)
        for f in formants
    )
    sound = voice * np.sin(9 * t) ** 2 + 0.01 * np.random.default_rng(0).standard_normal(len(t))
    return (sound / sound.std()).astype(np.float32)


def hisses(count: int) -> np.ndarray:
    """Clips of 50 ms. A clip's frames err together, so it takes many clips and not long ones."""
    return np.random.default_rng(0).standard_normal((count, RATE // 20), np.float32)


def whisper(name: str) -> Case:
    """A clip for each order of the sentences, each with its own length and voice.

    A clip's positions all share its encoder's error, which mostly shifts all logits alike. So on
    one clip, PyTorch's own digits scatter by 0.2 and its KL divergence by a third.
    """
    turns = range(len(SENTENCES))
    clips = [0.1 * vowels(2 + i, 120 + 15 * i) for i in turns]
    hear = transformers.WhisperFeatureExtractor.from_pretrained(name)
    features = hear(clips, sampling_rate=RATE, return_tensors="np")["input_features"]
    texts = ["".join(f" {line}" for line in SENTENCES[i:] + SENTENCES[:i]) for i in turns]
    tokens = transformers.AutoTokenizer.from_pretrained(name)(texts)["input_ids"]
    return on_arrays(name, input_features=features, decoder_input_ids=np.array(tokens))


def small(kind: str, folder: Path, exact: torch.dtype = torch.float64, **sizes: Any) -> Case:
    """With random weights, and SmolLM2's tokenizer."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=len(tokenizer), hidden_size=128, num_hidden_layers=3, **sizes
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return on_text(str(folder), exact)


class WordModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(500, 64), nn.Linear(128, 500)
        self.lstm = nn.LSTM(64, 128, 2, batch_first=True)

    def forward(self, tokens: torch.Tensor) -> Tensors:
        return {"logits": self.head(self.lstm(self.embed(tokens))[0])}


def lstm() -> Case:
    torch.manual_seed(0)
    module, data = WordModel().eval(), {"tokens": torch.randint(500, (8, 16)).numpy()}
    options = {"data": data, "output_kind": "logits"}
    return Case(module, options, lambda dtype: copy.deepcopy(module).to(dtype), one_by_one(data))


_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
_small_transformer = partial(small, intermediate_size=256, **_HEADS)
CASES: Mapping[str, Callable[[Path], Case]] = {  # each gets a scratch folder
    "smollm2": lambda _: on_text(SMOLLM2),
    "gpt2": lambda _: on_text("openai-community/gpt2"),
    "bert": lambda _: on_text("google-bert/bert-base-uncased", lines=with_gaps(6)),
    "t5": lambda _: on_text("google-t5/t5-small"),
    "vit": lambda _: on_doubtful_images("google/vit-base-patch16-224", 10),
    "resnet50": lambda _: on_doubtful_images("microsoft/resnet-50", 6),
    "whisper": lambda _: whisper("openai/whisper-tiny"),
    "wav2vec2": lambda _: on_arrays("facebook/wav2vec2-base-960h", input_values=hisses(400)),
    "qwen3": partial(_small_transformer, "qwen3"),
    "gemma2": partial(_small_transformer, "gemma2", sliding_window=8),
    # Its experts' kernel has no float64.
    "mixtral": partial(_small_transformer, "mixtral", exact=torch.float32, num_local_experts=4),
    "mamba": partial(small, "mamba"),
    "lstm": lambda _: lstm(),
}


@torch.no_grad()
def real_logits(case: Case, stored: torch.dtype, autocast: torch.dtype | None) -> torch.Tensor:
    """A row for each position of each sample."""
    module, rows = case.module(stored), []
    for sample in case.samples:
        inputs = {name: x.to(stored) if x.is_floating_point() else x for name, x in sample.items()}
        with torch.autocast("cpu", autocast) if autocast else nullcontext():
            rows.append(module(**inputs)["logits"].flatten(0, -2).double())
    return torch.cat(rows)


def real_figures(case: Case, dtype: str, exact: torch.Tensor) -> tuple[float, float]:
    """Digits, and the mean KL divergence."""
    narrow = getattr(torch, dtype.removeprefix("autocast-"))
    mode = (torch.float32, narrow) if dtype.startswith("autocast-") else (narrow, None)
    try:
        logits = real_logits(case, *mode)
    except RuntimeError:  # on most CPUs, oneDNN has no LSTM in float16
        with onednn(False):
            logits = real_logits(case, *mode)
    if not logits.isfinite().all():
        return 0.0, np.inf
    digits = -((logits - exact).norm() / exact.norm()).log10()
    return max(float(digits), 0.0), divergence(exact, logits)


def divergence(exact: torch.Tensor, logits: torch.Tensor) -> float:
    log_p, log_q = exact.log_softmax(-1), logits.log_softmax(-1)
    return float((log_p.exp() * (log_p - log_q)).sum(-1).mean())


def false_alarms(run: Run, real_kl: float, exact: torch.Tensor) -> list[str]:
    """Any `error`, if PyTorch's logits work. And `kernel_differs`, after which the report has the
    real run's figures, which would agree by themselves.
    """
    works = real_kl <= min(WORKING_KL, WORKING_SHARE * divergence(exact, torch.zeros_like(exact)))
    return [
        f"{x.code} in {x.layer}"
        for x in run.findings
        if x.code == "kernel_differs" or (works and x.severity == "error")
    ]


def kl_by_kernel(case: Case, dtype: str, exact: torch.Tensor) -> Iterator[float]:
    """PyTorch's own, with each choice of kernels for products and for attention."""
    for enabled in (True, False):
        for attention in (SDPBackend.FLASH_ATTENTION, SDPBackend.MATH):
            with onednn(enabled), sdpa_kernel(attention):
                kl = real_figures(case, dtype, exact)[1]
            yield kl


def agreements(name: str) -> Iterator[Agreement]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        case = CASES[name](Path(scratch))
        start = time.perf_counter()
        report = nnprec.analyze(case.source, dtype=DTYPES, device="cpu", **case.options)
        print(f"nnprec took {time.perf_counter() - start:.0f} s on {name}", file=sys.stderr)
        exact = real_logits(case, case.exact, None)
        for run in report.runs:
            output = next(each for each in run.outputs if each.tensor == "logits")
            digits, kl = real_figures(case, run.dtype, exact)
            alarms = false_alarms(run, kl, exact)
            found = Agreement(run.dtype, output.digits, digits, output.kl_divergence, kl, alarms)
            if not found.kl_met:
                own = ", ".join(f"{x:.2e}" for x in kl_by_kernel(case, run.dtype, exact))
                print(f"PyTorch's KL in {run.dtype}, by kernel: {own}", file=sys.stderr)
            yield found


def main(names: list[str]) -> bool:
    def cell(text: str, met: bool) -> str:
        return text if met else f"**{text}**"

    found = [(name, x) for name in names for x in agreements(name)]
    rows = [
        [
            name,
            x.dtype,
            cell(f"{x.digits:.2f} / {x.real_digits:.2f}", x.digits_met),
            cell(f"{x.kl:.2e} / {x.real_kl:.2e}", x.kl_met),
            cell(", ".join(x.false_alarms) or "none", not x.false_alarms),
        ]
        for name, x in found
    ]
    figures = ["Digits: nnprec / PyTorch", "KL: nnprec / PyTorch"]
    print_table(["Model", "Dtype", *figures, "False alarms"], rows)
    return all(x.digits_met and x.kl_met and not x.false_alarms for _, x in found)


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(CASES):
        sys.exit(f"unknown model {', '.join(sorted(unknown))}; choose from {', '.join(CASES)}")
    sys.exit(0 if main(sys.argv[1:] or [*CASES]) else 1)

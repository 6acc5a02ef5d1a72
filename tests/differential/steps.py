"""Small models of real architectures, and the digits that their gradients keep in plain PyTorch."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import transformers as tf
from torch import nn
from torch.nn import functional

import nnprec

WORDS, WIDTH = 211, 64
LOSS_SCALE = 1024  # without one, Whisper's first gradients do underflow in float16
_SIZES = {
    "hidden_size": WIDTH,
    "intermediate_size": 2 * WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}


class Case(NamedTuple):
    """The module, called with the data, gives its loss."""

    module: nn.Module
    data: dict[str, torch.Tensor]


def _tokens(rows=4, length=24):
    return torch.randint(3, WORDS, (rows, length))


def llama():
    config = tf.LlamaConfig(vocab_size=WORDS, num_key_value_heads=2, use_cache=False, **_SIZES)
    tokens = _tokens()
    return Case(tf.LlamaForCausalLM(config), {"input_ids": tokens, "labels": tokens})


def gpt2():
    config = tf.GPT2Config(
        vocab_size=WORDS, n_positions=32, n_embd=WIDTH, n_layer=2, n_head=4, use_cache=False
    )
    tokens = _tokens()
    return Case(tf.GPT2LMHeadModel(config), {"input_ids": tokens, "labels": tokens})


def bert():
    """A classifier of padded sentences."""
    config = tf.BertConfig(vocab_size=WORDS, max_position_embeddings=32, num_labels=5, **_SIZES)
    mask = (torch.arange(24) < torch.randint(8, 25, (8, 1))).long()
    labels = torch.randint(5, (8,))
    data = {"input_ids": _tokens(8) * mask, "attention_mask": mask, "labels": labels}
    return Case(tf.BertForSequenceClassification(config), data)


def t5(rows=32, length=32):
    """Models with ReLUs get larger batches, in which no single flip makes all of the error."""
    sizes = {"d_model": WIDTH, "d_kv": 16, "d_ff": 2 * WIDTH, "num_layers": 2, "num_heads": 4}
    config = tf.T5Config(vocab_size=WORDS, decoder_start_token_id=0, use_cache=False, **sizes)
    data = {"input_ids": _tokens(rows, length), "labels": _tokens(rows, 24)}
    return Case(tf.T5ForConditionalGeneration(config), data)


def _images(rows=8, side=32):
    return {"pixel_values": torch.randn(rows, 3, side, side), "labels": torch.randint(10, (rows,))}


def vit():
    config = tf.ViTConfig(image_size=32, patch_size=8, num_labels=10, **_SIZES)
    return Case(tf.ViTForImageClassification(config), _images())


def resnet(rows=32, side=64):
    sizes = {"embedding_size": 16, "hidden_sizes": [16, 32, 64], "depths": [1, 1, 1]}
    config = tf.ResNetConfig(layer_type="basic", num_labels=10, **sizes)
    return Case(tf.ResNetForImageClassification(config), _images(rows, side))


def whisper():
    sizes = {"layers": 1, "attention_heads": 4, "ffn_dim": 2 * WIDTH}
    config = tf.WhisperConfig(
        vocab_size=WORDS,
        num_mel_bins=20,
        d_model=WIDTH,
        max_source_positions=32,
        max_target_positions=16,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=2,
        decoder_start_token_id=1,
        use_cache=False,
        **{f"{part}_{key}": x for part in ("encoder", "decoder") for key, x in sizes.items()},
    )
    data = {"input_features": torch.randn(4, 20, 64), "labels": _tokens(4, 12)}
    return Case(tf.WhisperForConditionalGeneration(config), data)


class Recurrent(nn.Module):
    """A language model."""

    def __init__(self, kind):
        super().__init__()
        self.embed = nn.Embedding(WORDS, 32)
        self.cells = kind(32, 48, 2, batch_first=True)
        self.head = nn.Linear(48, WORDS)

    def forward(self, tokens):
        logits = self.head(self.cells(self.embed(tokens[:, :-1]))[0])
        wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return functional.cross_entropy(wide.flatten(0, 1), tokens[:, 1:].flatten())


def lstm():
    return Case(Recurrent(nn.LSTM), {"tokens": _tokens(8, 13)})


def gru():
    return Case(Recurrent(nn.GRU), {"tokens": _tokens(8, 13)})


class _Residual(nn.Module):
    def __init__(self, channels, width):
        super().__init__()
        self.first, self.second = (
            nn.Sequential(nn.GroupNorm(4, n), nn.SiLU(), nn.Conv2d(n, width, 3, padding=1))
            for n in (channels, width)
        )
        self.time = nn.Linear(WIDTH, width)
        self.skip = nn.Identity() if channels == width else nn.Conv2d(channels, width, 1)

    def forward(self, x, time):
        inner = self.first(x) + self.time(functional.silu(time))[..., None, None]
        return self.second(inner) + self.skip(x)


class UNet(nn.Module):
    """It predicts the noise in an image, as a diffusion model does."""

    def __init__(self):
        super().__init__()
        self.time = nn.Sequential(nn.Linear(16, WIDTH), nn.SiLU(), nn.Linear(WIDTH, WIDTH))
        self.stem = nn.Conv2d(3, 16, 3, padding=1)
        self.fine, self.coarse, self.up = _Residual(16, 16), _Residual(16, 32), _Residual(48, 16)
        self.down = nn.Conv2d(16, 16, 3, 2, 1)
        self.norm = nn.GroupNorm(4, 32)
        self.attention = nn.MultiheadAttention(32, 2, batch_first=True)
        self.out = nn.Sequential(nn.GroupNorm(4, 16), nn.SiLU(), nn.Conv2d(16, 3, 3, padding=1))

    def forward(self, image, noise, steps):
        angles = steps[:, None].float() * torch.logspace(0, -4, 8)
        time = self.time(torch.cat([angles.sin(), angles.cos()], 1).to(image.dtype))
        fine = self.fine(self.stem(0.8 * image + 0.6 * noise), time)
        x = self.coarse(self.down(fine), time)
        pixels = self.norm(x).flatten(2).mT
        x = x + self.attention(pixels, pixels, pixels, need_weights=False)[0].mT.reshape(x.shape)
        x = self.up(torch.cat([functional.interpolate(x, scale_factor=2), fine], 1), time)
        return functional.mse_loss(self.out(x), noise)


def unet():
    image, noise = torch.randn(2, 4, 3, 12, 12)
    return Case(UNet(), {"image": image, "noise": noise, "steps": torch.randint(1000, (4,))})


def lora():
    """As after some training, since a new adapter's B is zero and gives A no gradient."""
    import peft

    base, data = llama()
    config = peft.LoraConfig(target_modules="all-linear", lora_dropout=0.1, task_type="CAUSAL_LM")
    module = peft.get_peft_model(base, config)
    for name, weight in module.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(weight, std=0.02)
    return Case(module, data)


MODELS = {
    x.__name__: x for x in (llama, gpt2, bert, t5, vit, resnet, whisper, lstm, gru, unet, lora)
}


def built(model: Callable[[], Case], seed: int) -> Case:
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        module, data = model()
    return Case(module.train(), data)


def gradients(case: Case, dtype: str, seed: int, scale: float = 1.0) -> dict[str, torch.Tensor]:
    """The seed gives dropout's masks."""
    narrow = getattr(torch, dtype.removeprefix("autocast-"))
    held = torch.float32 if dtype.startswith("autocast") else narrow
    module = copy.deepcopy(case.module).to(held)
    data = {name: x.to(held) if x.is_floating_point() else x for name, x in case.data.items()}
    with torch.random.fork_rng(), torch.autocast("cpu", narrow, enabled=held != narrow):
        torch.manual_seed(seed)
        output = module(**data)
    (getattr(output, "loss", output) * scale).backward()
    return {name: x.grad.double() for name, x in module.named_parameters() if x.grad is not None}


def digits(found: dict[str, torch.Tensor], true: dict[str, torch.Tensor]) -> dict[str, float]:
    return {name: -math.log10((found[name] - x).norm() / x.norm()) for name, x in true.items()}


def true_gradients(case: Case, seed: int, scale: float = 1.0) -> dict[str, torch.Tensor]:
    """Without those that are zero, such as a key bias's: not even float32 has a digit of them."""
    true, near = (gradients(case, dtype, seed, scale) for dtype in ("float64", "float32"))
    return {name: x for name, x in true.items() if (near[name] - x).norm() < x.norm() / 10}


class Score(NamedTuple):
    """Digits, by parameter. A prediction that was not made is NaN."""

    theirs: list[float]
    simulated: list[float]
    predicted: list[float]
    inside: list[bool]  # the predicted interval, of those that have one
    alarms: list[str]  # a `kernel_differs` is one, since the real run's figures then replace ours

    @classmethod
    def of(cls, run, found: dict[str, torch.Tensor], true: dict[str, torch.Tensor]) -> "Score":
        outputs = {output.tensor: output for output in run.outputs}
        ours = [outputs[f"grad/{name}"] for name in true]
        alarms = (x for x in run.findings if x.severity == "error" or x.code == "kernel_differs")
        return cls(
            [*digits(found, true).values()],
            [x.digits for x in ours],
            [math.nan if x.predicted_digits is None else x.predicted_digits for x in ours],
            [ends[0] <= x.digits <= ends[1] for x in ours if (ends := x.predicted_interval)],
            [f"{x.severity} {x.code} in {x.layer}" for x in alarms],
        )

    @classmethod
    def joined(cls, scores: Sequence["Score"]) -> "Score":
        return cls(*([x for part in parts for x in part] for parts in zip(*scores, strict=True)))

    @property
    def gaps(self):
        """nnprec reports no fewer digits than 0."""
        return abs(np.subtract(self.simulated, np.maximum(self.theirs, 0)))

    @property
    def median_gap(self) -> float:
        return np.median(self.gaps)

    @property
    def within(self) -> float:
        return np.mean(self.gaps <= 0.3)

    @property
    def median_predicted_gap(self) -> float:
        gaps = abs(np.subtract(self.predicted, self.simulated))
        return np.median(np.where(np.isnan(gaps), np.inf, gaps))

    def misses(self, predicted: bool = True) -> list[str]:
        goals = {
            f"the median gap is {self.median_gap:.2f}": self.median_gap <= 0.1,
            f"only {self.within:.0%} are within 0.3": self.within >= 0.95,
            f"the prediction's median gap is {self.median_predicted_gap:.2f}": (
                self.median_predicted_gap <= 0.1 or not predicted
            ),
        }
        return [*(miss for miss, is_met in goals.items() if not is_met), *self.alarms]


def scores(case: Case, dtypes: Sequence[str], seed: int) -> dict[str, Score]:
    """For each dtype that PyTorch can run the model in, on this CPU."""
    train = {"loss_scale": LOSS_SCALE, "batch_size": len(next(iter(case.data.values())))}
    options = {"device": "cpu", "gradients": True, "train": train}
    report = nnprec.analyze(case.module, data=case.data, dtype=dtypes, seed=seed, **options)
    true = true_gradients(case, seed, LOSS_SCALE)
    return {
        run.dtype: Score.of(run, gradients(case, run.dtype, seed, LOSS_SCALE), true)
        for run in report.runs
        if _runs(case, run.dtype)
    }


def _runs(case: Case, dtype: str) -> bool:
    """Under autocast an LSTM needs oneDNN, which has 16-bit types only on some CPUs."""
    try:
        gradients(case, dtype, 0)
    except RuntimeError as error:
        if "primitive descriptor" not in str(error):
            raise
        return False
    return True

"""`python -m benchmarks.training.update_hazards`: hazards of the update, planted in a small model.

Each must be named with its cause and module. Real PyTorch must show the harm, and show it gone
with the remedy. Its healthy twin, which differs in one thing, must have no error.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import nn

import nnprec
from benchmarks.training.pytorch_loop import RealRun, real_run, with_options

VOCABULARY, USED, WIDTH, BATCH = 48, 32, 32, 4
HARMED, SOUND = 0.4, 0.15  # the error of what should have changed, relative to float64's change


class Norm(nn.Module):
    """Its gain is the weight, or else 1 plus the weight, as in Gemma."""

    def __init__(self, centred: bool) -> None:
        super().__init__()
        self.offset = float(centred)
        self.weight = nn.Parameter(torch.full((WIDTH,), 1 - self.offset))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        return (nn.functional.rms_norm(wide, (WIDTH,), eps=1e-6) * (self.offset + self.weight)).to(
            x.dtype
        )


class Bigram(nn.Module):
    def __init__(self, centred: bool = True, spread: float = 0.02, gain: float = 1.0) -> None:
        super().__init__()
        self.embed, self.norm, self.gain = nn.Embedding(VOCABULARY, WIDTH), Norm(centred), gain
        self.hidden = nn.Linear(WIDTH, WIDTH, bias=False)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        draws = torch.Generator().manual_seed(0)
        for layer, size in ((self.embed, spread), (self.hidden, 0.03), (self.head, 0.03)):
            values = size * torch.randn(layer.weight.shape, generator=draws)
            layer.weight.data = values.half().bfloat16().float()  # the same start in every dtype

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        logits = self.head(torch.tanh(self.hidden(self.norm(self.embed(tokens[:, :-1])))))
        wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return self.gain * nn.functional.cross_entropy(wide.flatten(0, 1), tokens[:, 1:].flatten())


@dataclass(frozen=True)
class Setup:
    dtype: str
    keys: Mapping[str, Any]
    model: Mapping[str, Any] = field(default_factory=dict)
    batches: int = 1

    def but(self, **changes: Any) -> "Setup":
        """`keys` and `model` add to what is there."""
        added = {x: {**getattr(self, x), **changes.pop(x, {})} for x in ("keys", "model")}
        return replace(self, **added, **changes)

    @property
    def tokens(self) -> torch.Tensor:
        draws = torch.Generator().manual_seed(1)
        return torch.randint(USED, (self.batches * BATCH, 17), generator=draws)

    def simulated(self) -> Any:
        keys = {**self.keys, "batch_size": BATCH}
        options: Any = {"data": self.tokens, "dtype": self.dtype, "device": "cpu", "train": keys}
        return nnprec.train(Bigram(**self.model), **options).runs[0]

    def real(self) -> RealRun:
        batches = self.tokens.split(BATCH)
        return real_run(Bigram(**self.model), nn.Module.__call__, batches, self.dtype, self.keys)


Change = Callable[[RealRun, str], torch.Tensor]  # of a parameter, by its name


def _way(run: RealRun, name: str) -> torch.Tensor:
    return run.weights[name].double() - run.start[name].double()


def _decay(run: RealRun, name: str) -> torch.Tensor:
    """Nothing else moves the rows of tokens that never occur."""
    return _way(run, name)[USED:]


def _average(run: RealRun, name: str) -> torch.Tensor:
    return run.average[name].double() - run.start[name].double()


class Hazard(NamedTuple):
    cause: tuple[str, str]  # a finding's `code` and `part`
    module: str
    setup: Setup
    twin: Mapping[str, Any]  # for `Setup.but`
    alone: bool = False  # no other module suffers
    change: Change = _way


_ADAM = {"optimizer": "adam", "lr": 1e-3, "steps": 6}
_SGD = {"optimizer": "sgd", "lr": 0.1, "steps": 1}
_WIDE = {"master_weights": "float32"}
_LOST, _STUCK = ("lost_updates", "update"), ("stuck_average", "average")
_STALLED = "stagnation", "accumulation"

HAZARDS = {
    "norm weights stay at 1": Hazard(
        _LOST,
        "norm",
        Setup("bfloat16", _ADAM, {"centred": False}),
        {"model": {"centred": True}},
        alone=True,
    ),
    "large embeddings lose their updates": Hazard(
        _LOST,
        "embed",
        Setup("bfloat16", {**_ADAM, "lr": 5e-4}, {"spread": 1.0}),
        {"model": {"spread": 0.02}},
        alone=True,
    ),
    "weight decay does nothing": Hazard(
        ("lost_decay", "weight_decay"),
        "embed",
        Setup("bfloat16", {**_ADAM, "optimizer": "adamw", "weight_decay": 0.1}),
        {"dtype": "autocast-bfloat16"},
        change=_decay,
    ),
    "eps underflows": Hazard(
        ("underflow", "eps"), "embed", Setup("float16", _ADAM), {"dtype": "bfloat16"}
    ),
    "the second moment underflows": Hazard(
        ("underflow", "second_moment"),
        "head",
        Setup("float16", {**_ADAM, "lr": 1e-4, "eps": 1e-5}, {"gain": 0.2}),
        {"keys": {"eps": 1e-2, "lr": 1e-2}},
    ),
    "a bfloat16 average is stuck": Hazard(
        _STUCK,
        "hidden",
        Setup("autocast-bfloat16", {**_ADAM, "ema.decay": 0.999, "ema.dtype": "bfloat16"}),
        {"keys": {"ema.decay": 0.5}},
        change=_average,
    ),
    "a float16 average by mul_ and add_ is stuck": Hazard(
        _STUCK,
        "hidden",
        Setup(
            "float32",
            {**_ADAM, "ema.decay": 0.9999, "ema.dtype": "float16", "ema.update": "mul_add"},
        ),
        {"keys": {"ema.dtype": "float32"}},
        change=_average,
    ),
    "1,024 steps accumulate in .grad": Hazard(
        _STALLED,
        "head",
        Setup("bfloat16", {**_SGD, **_WIDE, "accumulate_steps": 1024}, batches=2),
        {"keys": {"accumulate_steps": 4}},
    ),
    "2,048 ranks reduce in bfloat16": Hazard(
        _STALLED,
        "hidden",
        Setup(
            "autocast-bfloat16",
            {**_SGD, "accumulate_steps": 2048, "gradient_dtype": "bfloat16"},
            batches=4,
        ),
        {"keys": {"accumulate_steps": 8}},
    ),
    "the norm for clipping overflows": Hazard(
        ("overflow", "clipping"),
        "embed",
        Setup("float16", {**_SGD, "steps": 3, "max_grad_norm": 1.0}, {"gain": 5e5}),
        {"model": {"gain": 1e4}},
        alone=True,
    ),
    "a static loss scale is too large": Hazard(
        ("exploding_gradient", "loss_scale"),
        "head",
        Setup("autocast-float16", {**_ADAM, "loss_scale": 2**22}),
        {"keys": {"loss_scale": "dynamic"}},
        alone=True,
    ),
    "a static loss scale is too small": Hazard(
        ("vanishing_gradient", "loss_scale"),
        "hidden",
        Setup("autocast-float16", {**_SGD, "lr": 1e4, "loss_scale": 2}, {"gain": 1e-5}),
        {"keys": {"loss_scale": "dynamic"}},
    ),
}


class Score(NamedTuple):
    named: bool
    harm: float  # in real PyTorch
    remedy: str
    left: float  # of the harm, with the remedy
    twin_passes: bool

    @property
    def is_met(self) -> bool:
        return self.named and not self.harm < HARMED and self.left < SOUND and self.twin_passes


def score(hazard: Hazard) -> Score:
    setup, name = hazard.setup, f"{hazard.module}.weight"
    errors = [x for x in setup.simulated().findings if x.severity == "error"]
    own = next((x for x in errors if x.layer == hazard.module), None)
    named = own is not None and {(x.code, x.part) for x in errors} == {hazard.cause}
    named = (
        named and bool(own and own.cured and own.pytorch) and (len(errors) == 1 or not hazard.alone)
    )
    true = hazard.change(setup.but(dtype="float64").real(), name)

    def harm(setup: Setup) -> float:
        return float((hazard.change(setup.real(), name) - true).norm() / true.norm())

    options = own.options if own else ()
    dtype, keys = with_options(setup.dtype, setup.keys, options)
    twin = setup.but(**hazard.twin).simulated()
    passes = twin.outcome == "learns" and all(x.severity != "error" for x in twin.findings)
    return Score(
        named, harm(setup), " ".join(options), harm(setup.but(dtype=dtype, keys=keys)), passes
    )


if __name__ == "__main__":
    print(f"{'hazard':45} named   harm   left  twin    remedy")
    scores = []
    for title, hazard in HAZARDS.items():
        scores.append(found := score(hazard))
        print(
            f"{title:45} {'yes' if found.named else 'NO':5} {found.harm:6.2f} {found.left:6.2f}  "
            f"{'passes' if found.twin_passes else 'FAILS':6}  {found.remedy}",
            flush=True,
        )
    print(f"{sum(x.is_met for x in scores)} of {len(scores)} meet every condition.")

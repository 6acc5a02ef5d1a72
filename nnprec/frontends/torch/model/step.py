"""A training step as one function: from a batch to the loss, and each parameter's gradient."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch.nn import functional

from nnprec.config.train import TrainConfig
from nnprec.engine.model import GRADIENT, LOSS, LOSS_SCALE, TARGETS
from nnprec.frontends.shared.step import projection
from nnprec.reference.sequences import DECODER_MASK_INPUT, MASK_INPUT
from nnprec.results import LossKind

Tensors = Mapping[str, Any]

_IGNORED = -100  # cross_entropy's own mark for a position with no target
_MASKED_MODELS = "ForMaskedLM", "ForPreTraining"  # transformers' classes that predict in place


@dataclass(frozen=True)
class StepFunction:
    seed: int
    kind: LossKind | None = None  # until a forward pass has shown which suits the outputs
    output: str = ""  # that the loss is, or is computed from. A projection takes them all
    tokens: str = ""  # for the loss of a text: the input that holds it
    shift: int = 1  # and how far ahead the logits predict

    def chosen(self, module: Any, inputs: Tensors, outputs: Tensors, train: TrainConfig) -> Self:
        """From one forward pass. Raises ValueError if the outputs suit no loss."""
        floats = {name: y for name, y in outputs.items() if y.is_floating_point()}
        scalars = [name for name, y in floats.items() if y.ndim == 0 and y.requires_grad]
        if own := [LOSS] if LOSS in floats else _training_all(scalars, floats):
            if len(own) > 1:
                raise ValueError(f"it gives {len(own)} scalars, and none is named '{LOSS}'")
            return replace(self, kind="own", output=own[0])
        if not floats:
            raise ValueError("it has no floating-point output")
        main = "logits" if "logits" in floats else next(iter(floats))
        if train.targets.data is not None:
            return replace(self, kind=train.loss, output=main)
        if tokens := _predicted_input(module, inputs, floats[main]):
            is_masked = any(type(x).__name__.endswith(_MASKED_MODELS) for x in module.modules())
            return replace(
                self, kind="text", output=main, tokens=tokens, shift=0 if is_masked else 1
            )
        return replace(self, kind="projection", output=main)

    def loss(self, inputs: Tensors, outputs: Tensors) -> Any:
        """Ours are computed in float32, as autocast and transformers do."""
        y = outputs[self.output]
        match self.kind:
            case "own":
                return y.mean() if y.ndim else y
            case "mse":
                return functional.mse_loss(_wide(y), inputs[TARGETS].to(_wide(y).dtype))
            case "cross_entropy":
                return _cross_entropy(y, inputs[TARGETS])
            case "text":
                return _cross_entropy(y, self._next_tokens(inputs))
        trained = {name: x for name, x in outputs.items() if x.requires_grad}
        first, *others = (self._projected(name, x) for name, x in (trained or {"": y}).items())
        return sum(others, first)

    def _next_tokens(self, inputs: Tensors) -> Any:
        """Padding neither predicts nor is predicted."""
        mask = inputs.get(DECODER_MASK_INPUT if self.tokens.startswith("decoder_") else MASK_INPUT)
        tokens = inputs[self.tokens].long()
        is_padded = mask is not None and mask.shape == tokens.shape
        tokens = tokens.masked_fill(mask == 0, _IGNORED) if is_padded else tokens
        tokens = functional.pad(tokens[..., self.shift :], (0, self.shift), value=_IGNORED)
        return tokens.masked_fill(mask == 0, _IGNORED) if is_padded else tokens

    def _projected(self, name: str, y: Any) -> Any:
        direction = torch.tensor(projection(self.seed, name, tuple(y.shape))).to(y.device)
        return (_wide(y) * direction).sum()


def with_gradients(module: Any, loss: Any, inputs: Tensors) -> dict[str, Any]:
    """As a training loop gets them: outside autocast, and from `.grad`."""
    if not loss.requires_grad:
        raise ValueError("the loss depends on no trainable parameter")
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        module.zero_grad()  # a forward pass may have called backward() itself
        (loss * inputs[LOSS_SCALE]).backward()
    found = {GRADIENT + name: x.grad for name, x in module.named_parameters() if x.grad is not None}
    return {LOSS: loss.detach(), **found}


def _training_all(scalars: list[str], outputs: Tensors) -> list[str]:
    """One that misses some of the weights behind the other outputs is a penalty or a scale."""
    return [name for name in scalars if last_nodes([outputs[name]]) == last_nodes(outputs.values())]


def last_nodes(tensors: Iterable[Any]) -> set[Any]:
    """The nodes of autograd's graph at which these tensors' gradients end."""
    todo = [x.grad_fn for x in tensors if x.grad_fn]
    seen = {*todo}
    while todo:
        new = {node for node, _ in todo.pop().next_functions if node} - seen
        todo += new
        seen |= new
    return {node for node in seen if not node.next_functions}


def _predicted_input(module: Any, inputs: Tensors, logits: Any) -> str | None:
    """A language model gives a score for each row of its table of tokens, at each position."""
    rows = {x.num_embeddings for x in module.modules() if isinstance(x, torch.nn.Embedding)}
    if logits.ndim != 3 or logits.shape[-1] not in rows or logits.shape[1] < 2:
        return None
    fitting = [
        name
        for name, x in inputs.items()
        if not x.is_floating_point() and x.shape == logits.shape[:2] and "mask" not in name
    ]
    return min(fitting, key=lambda name: not name.startswith("decoder_"), default=None)


def _cross_entropy(logits: Any, targets: Any) -> Any:
    """Classes lie along the last axis. The targets are their numbers, or their probabilities."""
    rows = _wide(logits).reshape(-1, logits.shape[-1])
    if targets.is_floating_point():
        return functional.cross_entropy(rows, targets.reshape(rows.shape).to(rows.dtype))
    return functional.cross_entropy(rows, targets.reshape(-1))


def _wide(y: Any) -> Any:
    return y.to(torch.promote_types(y.dtype, torch.float32))

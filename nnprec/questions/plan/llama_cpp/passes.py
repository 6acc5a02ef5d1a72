"""Runs the model in PyTorch, to price each candidate tensor and to measure a whole file.

To second order, the KL divergence is half the mean square of the change in the log-probability of
a token drawn from the model. A layer's part of that change is the gradient at its result, times
the change in that result, and the candidates' weights are known.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from nnprec.engine.executor import Progress
from nnprec.errors import UserError
from nnprec.frontends.torch.huggingface.gguf_file import GgufFile
from nnprec.frontends.torch.huggingface.gguf_model import GgufModel
from nnprec.numerics.arrays import Array
from nnprec.questions.plan.llama_cpp.sizes import TABLE, block_of

_BATCH_TOKENS = 1024  # each batch dequantises every candidate again
_HALVES = {"F16": torch.float16, "BF16": torch.bfloat16}


class _Use(NamedTuple):
    """One layer's use of a tensor. A tied embedding has two: as the table, and as the head."""

    layer: Any
    input: Any
    result: Any
    gradient: Any


class Measured(NamedTuple):
    divergences: Array  # the mean of each piece
    agreement: float


@dataclass(frozen=True)
class Passes:
    model: GgufModel
    module: Any
    seed: int
    progress: Progress

    def table_importance(self, pieces: Array) -> Array:
        """What an error in each column of the embedding costs, as the table and as a tied head."""
        columns = 0.0
        for batch in self._uses([TABLE], pieces, "Weighing the embedding"):
            for use in batch[TABLE]:
                squares = use.gradient.square()
                if use.input.is_floating_point():
                    squares = squares.sum(-1, keepdim=True) * use.input.square()
                columns += squares.sum((0, 1)).numpy()
        return np.asarray(columns / pieces.size)

    def prices(self, files: Sequence[Mapping[str, GgufFile]], pieces: Array) -> dict[Any, float]:
        """By (tensor, type): the KL divergence that each adds, as the file beside it holds it."""
        prices: dict[Any, float] = defaultdict(float)
        tensors = [*dict.fromkeys(name for each in files for name in each)]
        for batch in self._uses(tensors, pieces, "Pricing tensors"):
            for name, file in (pair for each in files for pair in each.items()):
                type, weights = file.tensors[name].type, self._weights(file, name)
                for layer, input, result, gradient in batch[name]:
                    given = {"weight": weights}, (_as_read(input, type),)
                    with torch.no_grad():
                        error = torch.func.functional_call(layer, *given).sub_(result)
                    change = error.mul_(gradient).sum(-1)
                    prices[name, type] += float(change.square().sum()) / (2 * pieces.size)
        return prices

    def measure(self, files: Sequence[GgufFile], pieces: Array) -> list[Measured]:
        """Each file against the model that it was made from."""
        found: list[list[tuple[Any, Any]]] = [[] for _ in files]
        with torch.no_grad():
            for tokens in self._batches(pieces, "Confirming"):
                exact = self._logits(tokens).log_softmax(-1)
                for file, figures in zip(files, found, strict=True):
                    own = self._logits_of(file, tokens).log_softmax(-1)
                    same = own.argmax(-1) == exact.argmax(-1)
                    divergences = own.neg_().add_(exact).mul_(exact.exp()).sum(-1)
                    figures.append((divergences.mean(-1), same.double().mean(-1)))
        joined = ([torch.cat(x).double() for x in zip(*each, strict=True)] for each in found)
        return [Measured(kl.clamp(min=0).numpy(), float(same.mean())) for kl, same in joined]

    def _logits(self, tokens: Any) -> Any:
        logits = self.module(tokens, use_cache=False).logits
        if not logits.sum().isfinite():
            cause = "the model's own logits are not finite on this text"
            raise UserError(cause, place=str(self.model.file.parts[0]))
        return logits

    def _logits_of(self, file: GgufFile, tokens: Any) -> Any:
        """Only one tensor is dequantised at a time, so the model is not held twice."""
        with ExitStack() as hooks:
            for name, tensor in file.tensors.items():
                if tensor.type == self.model.file.tensors[name].type:
                    continue
                for layer in self._layers(name):

                    def swap(layer: Any, args: Any, name: str = name) -> Any:
                        layer._parameters["weight"] = self._weights(file, name)
                        return _as_read(args[0], file.tensors[name].type)

                    def restore(layer: Any, *_: Any, own: Any = layer.weight) -> None:
                        layer._parameters["weight"] = own

                    hooks.enter_context(layer.register_forward_pre_hook(swap))
                    hooks.enter_context(layer.register_forward_hook(restore, always_call=True))
            return self.module(tokens, use_cache=False).logits

    def _uses(
        self, tensors: Sequence[str], pieces: Array, stage: str
    ) -> Iterator[Mapping[str, list[_Use]]]:
        """For each batch. The same seed draws the same tokens for every candidate."""
        draws = torch.Generator().manual_seed(self.seed)
        layers = [(name, layer) for name in tensors for layer in self._layers(name)]
        seen: dict[Any, tuple[Any, Any]] = {}
        uses: dict[str, list[_Use]] = defaultdict(list)

        def keep(layer: Any, args: Any, result: Any) -> None:
            seen[layer] = args[0].detach(), result.requires_grad_()

        for tokens in self._batches(pieces, stage):
            uses.clear()  # before the next batch takes as much memory
            with torch.enable_grad(), ExitStack() as hooks:
                for _, layer in layers:
                    hooks.enter_context(layer.register_forward_hook(keep))
                drawn = _drawn(self._logits(tokens).log_softmax(-1), draws)
                gradients = torch.autograd.grad(drawn, [seen[x][1] for _, x in layers])
            for (name, layer), gradient in zip(layers, gradients, strict=True):
                input, result = seen.pop(layer)
                uses[name].append(_Use(layer, input, result.detach(), gradient))
            del gradients
            yield uses

    def _batches(self, pieces: Array, stage: str) -> Iterator[Any]:
        batches = torch.from_numpy(pieces).split(max(_BATCH_TOKENS // pieces.shape[1], 1))
        for done, tokens in enumerate(batches):
            self.progress(stage, done, len(batches))
            yield tokens

    def _layers(self, tensor: str) -> list[Any]:
        weight = self.module.get_parameter(self.model.parameters[tensor])
        return [x for x in self.module.modules() if getattr(x, "weight", None) is weight]

    def _weights(self, file: GgufFile, tensor: str) -> Any:
        return replace(self.model, file=file).weights(tensor).float()


def _drawn(log_probabilities: Any, draws: Any) -> Any:
    """The sum of those of one token drawn at each position."""
    totals = log_probabilities.detach().exp().cumsum_(-1)
    marks = torch.rand((*totals.shape[:-1], 1), generator=draws) * totals[..., -1:]
    return log_probabilities.gather(-1, torch.searchsorted(totals, marks)).sum()


def _as_read(input: Any, type: str) -> Any:
    """llama.cpp's CPU kernels round what a matrix multiplies: to 8 bits, in the matrix's blocks.

    Beside an outlier, a block of 256 loses much more than one of 32.
    """
    if not input.is_floating_point():
        return input
    if type in _HALVES:
        return input.to(_HALVES[type]).float()
    blocks = input.unflatten(-1, (-1, block_of(type)))
    steps = (blocks.abs().amax(-1, keepdim=True) / 127).clamp_(min=torch.finfo().tiny)
    return (blocks / steps).round_().mul_(steps).flatten(-2)

"""Prices llama.cpp's types for each tensor, solves for a size, and holds that to the stock mix."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from nnprec.config.budget import Limits
from nnprec.config.input import InputConfig
from nnprec.engine.executor import Progress
from nnprec.errors import UserError
from nnprec.frontends.torch.huggingface.gguf_file import GgufFile
from nnprec.frontends.torch.huggingface.gguf_model import GgufModel
from nnprec.frontends.torch.huggingface.hub import load_gguf, load_tokenizer
from nnprec.questions.plan.llama_cpp.passes import Measured, Passes
from nnprec.questions.plan.llama_cpp.programs import LlamaCpp
from nnprec.questions.plan.llama_cpp.sizes import TABLE, Sizes, Types, bits_of, bytes_of
from nnprec.questions.plan.llama_cpp.text import Pieces
from nnprec.questions.plan.prices import Goal, Prices
from nnprec.questions.plan.results import GgufMix, GgufPlan, Plan
from nnprec.questions.plan.solver import most_accurate_within

Candidates = Mapping[str, Sequence[str]]  # by tensor


@dataclass(frozen=True)
class PlannedFile:
    plan: Plan
    path: Path  # in the scratch folder, until the next plan


class FileSearch:
    """The importance and the prices do not depend on the size, so plans may share them."""

    def __init__(
        self, sizes: Sizes, input: InputConfig, seed: int, folder: Path, progress: Progress
    ) -> None:
        self._sizes, self._progress = sizes, progress
        self._programs = LlamaCpp(sizes.file, folder)
        # By (tensor, type). To leave a tensor as it is costs nothing.
        self._prices = {(name, x.type): 0.0 for name, x in sizes.file.tensors.items()}
        path = sizes.file.parts[0]
        module: Any = load_gguf(path).function
        module.requires_grad_(False)
        tokenizer = load_tokenizer(module, str(path))
        self.pieces = Pieces.of(input, tokenizer, module.config.max_position_embeddings)
        self._passes = Passes(GgufModel.opened(path), module, seed, progress)
        # Before llama-imatrix, which fails without a cause on a model that is not finite.
        table = self._passes.table_importance(self.pieces.priced)
        progress("Measuring importance", 0, 1)
        self._programs.measure_importance(self.pieces.important, self.pieces.priced.shape[1])
        self._programs.complete_importance({TABLE: table})
        self._stock_sizes = self._programs.stock_sizes()

    def plan(self, most: int) -> PlannedFile:
        """`most` is in bytes, and the smallest mix must fit."""
        candidates = self._sizes.worth_pricing(most)
        self._price(candidates)
        types = self._solved(candidates, most)
        stock_name, stock = self._stock(most) or (None, None)
        self._progress("Making the mix", 0, 1)
        own = self._programs.mixed("mix", types, like=stock_name)
        if (made := bytes_of(own)) > most:
            raise UserError(f"llama-quantize made {made:,} bytes, where {most:,} were the most")
        files = [own, stock] if stock else [own]
        measured = self._passes.measure(files, self.pieces.unseen)
        mix = _described(own, measured[0])
        rival = _described(stock, measured[1]) if stock else None
        stock_wins = (
            rival is not None
            and rival.kl_divergence < mix.kl_divergence
            and self._sizes.allows(rival.types)
        )
        best = stock if stock and stock_wins else own
        parameters = self._sizes.parameters
        plan = Plan(
            layers={name: best.tensors[name].type for name in parameters},
            parameters=parameters,
            bits_per_weight=8 * bytes_of(best) / sum(parameters.values()),
            simulations=len(files),
            unseen_samples=len(self.pieces.unseen),
            uniform=None,
            wide=[],
            gguf=GgufPlan(
                mix=mix,
                prices={name: self._prices[name, type] for name, type in types.items()},
                stock=rival,
                stock_name=stock_name,
                stock_wins=stock_wins,
                tokens=self.pieces.unseen.shape[1],
            ),
        )
        return PlannedFile(plan, best.parts[0])

    def _price(self, candidates: Candidates) -> None:
        """One file holds a candidate of every tensor, so few are made."""
        new = [
            [type for type in types if (name, type) not in self._prices]
            for name, types in candidates.items()
        ]
        # A tensor whose candidates have run out is not read, so it takes a quick, small type.
        fillers = {name: "Q8_0" if "Q8_0" in x else x[-1] for name, x in candidates.items()}
        rounds, files = [*zip_longest(*new)], []
        for done, picks in enumerate(rounds):
            self._progress("Making candidates", done, len(rounds))
            types = {name: x for name, x in zip(candidates, picks, strict=True) if x}
            file = self._programs.mixed(f"candidate-{done}", fillers | types)
            files.append(dict.fromkeys(types, file))
        if files:
            self._prices |= self._passes.prices(files, self.pieces.priced)
        for path in self._programs.folder.glob("candidate-*"):
            path.unlink()

    def _solved(self, candidates: Candidates, most: int) -> Types:
        offered = {x for each in candidates.values() for x in each}
        types = sorted(offered, key=lambda x: (bits_of(x), x))
        sizes = np.array([[self._sizes.bytes(name, x) for x in types] for name in candidates])
        variances, barred = np.zeros((*sizes.shape, 1)), {}
        for row, (name, own) in enumerate(candidates.items()):
            for column, type in enumerate(types):
                if type in own and math.isfinite(price := self._prices[name, type]):
                    variances[row, column] = price
                else:
                    barred[row, column] = math.nan
        goal = Goal(0, Limits.empty(), 0.0, by_loss=True, by_kl=True)
        prices = Prices([goal], sizes, variances, {}, np.ones((len(types),) * 2, bool), barred)
        room, cut = most - self._sizes.fixed, 0
        while choice := most_accurate_within(prices, sizes, room - cut):
            if not prices.allows(choice):
                break
            if (excess := int(prices.cost(choice)) - room) <= 0:
                return {name: types[x] for name, x in zip(candidates, choice, strict=True)}
            cut = 2 * cut + excess  # the solver's tolerance is of the whole size
        cause = "every mix of this size overflows: some values are too large for its types"
        raise UserError(cause, place=str(self._sizes.file.parts[0]))

    def _stock(self, most: int) -> tuple[str, GgufFile] | None:
        """The largest that fits. Of equals, the last listed."""
        file = self._sizes.file
        header = bytes_of(file) - sum(x.bytes for x in file.tensors.values())
        rising = sorted(self._stock_sizes.items(), key=lambda x: x[1])
        for mix, size in reversed(rising):
            if header + size <= most:
                self._progress(f"Making {mix}", 0, 1)
                if bytes_of(made := self._programs.stock("stock", mix)) <= most:
                    return mix, made
        return None


def _described(file: GgufFile, measured: Measured) -> GgufMix:
    pieces = np.nan_to_num(measured.divergences, nan=math.inf, posinf=math.inf)
    with np.errstate(invalid="ignore"):
        spread = float(pieces.std(ddof=1))
    return GgufMix(
        types={name: x.type for name, x in file.tensors.items()},
        bytes=bytes_of(file),
        kl_divergence=float(pieces.mean()),
        kl_error=spread / math.sqrt(len(pieces)),
        agreement=measured.agreement,
    )

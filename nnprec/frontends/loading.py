"""Hands a model, and any original of it, to the front end that reads its kind."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from nnprec.config.file import Config, GgufName, HubName, own_config
from nnprec.config.input import InputConfig
from nnprec.data.checkpoints import checkpoint_files
from nnprec.data.input_error import TrueValues
from nnprec.engine.evaluate import evaluate
from nnprec.engine.model import Model
from nnprec.errors import UserError, require
from nnprec.frontends.shared.needs import Modes, Needs
from nnprec.frontends.yaml import load_network
from nnprec.frontends.yaml.step import load_step
from nnprec.graph.primitives import Fact

_DOMAIN_TRIALS = 4  # evaluations


def load_model(
    config: Config, path: Path | None, modes: Modes, needs: Needs
) -> tuple[Model, list[Path]]:
    """The model, and the files that it was read from. Only a PyTorch model has `modes`."""
    if config.onnx and needs.step:
        hint = "give the PyTorch module, or write its layers in a YAML file"
        raise UserError("an ONNX model cannot be trained", place=str(config.onnx), hint=hint)
    if config.onnx:
        require("onnx", "reading ONNX models", str(path or config.onnx))
        from nnprec.frontends.onnx import load_onnx

        original = own_config(config.original) if config.original else None
        model, files = load_onnx(config.onnx, config.input, config.seed, original)
        files = [config.onnx, *files]
    elif config.module is not None:
        if isinstance(config.module, GgufName):
            for package in ("gguf", "torch", "transformers"):
                require("gguf", "reading GGUF files", str(config.module), package)
        require("torch", "reading PyTorch models", str(path or "model"))
        if isinstance(config.module, HubName):
            require("torch", "reading Hugging Face models", str(config.module), "transformers")
        from nnprec.frontends.torch import load_torch

        model, files = load_torch(
            config.module, config.input, config.seed, modes, needs, config.train
        )
    else:
        model = load_network(config, config.name or (path.stem if path else ""))
        return load_step(model, config) if needs.step else model, []
    return replace(model, name=config.name or model.name), files


def load_original(model: Model, source: Path | Mapping[str, Any]) -> tuple[Model, list[Path]]:
    """The model with its original beside it, and the original's files."""
    from nnprec.frontends.original import with_original  # which loads numba
    from nnprec.frontends.original.ports import blaming_the_pair, samples_for_original

    own, path = own_config(source), source if isinstance(source, Path) else None
    shape = None if own.imported else own.input.shape
    # With the same batch, its values lie as the converted model's do, wherever that axis is.
    batch = model.graph.rows if model.graph.rows > 1 else None
    keys = {"data": samples_for_original(model), "shape": shape, "batch": batch}
    input = InputConfig.model_validate(keys)
    with blaming_the_pair():
        original, files = load_model(
            own.model_copy(update={"input": input}), path, Modes(), Needs()
        )
    if original.quantised:
        cause = "the original is quantised itself"
        hint = "give the floating-point model after --original, and the quantised one first"
        raise UserError(cause, place=str(path or "original"), hint=hint)
    named = (file for file in (path, *named_files(own)) if isinstance(file, Path))
    return with_original(model, original), [*named, *files]


def named_files(config: Config) -> list[object]:
    targets = config.train and config.train.targets.file
    weights = checkpoint_files(config.weights) if isinstance(config.weights, Path) else []
    return [*weights, config.input.data, config.input.text, config.input.calibration, targets]


def within_domain(model: Model) -> Model:
    """Keeps the true values of on-grid samples where the model is defined.

    A black pixel's true value may be below 0, unless the model takes its square root.
    """
    samples, nodes = model.samples, model.graph.nodes
    if not isinstance(samples, TrueValues) or not any(x.primitive.has(Fact.PARTIAL) for x in nodes):
        return model
    inside = replace(model, samples=replace(samples, within_range=True))
    return inside if _nans(model) > _nans(inside) else model


def _nans(model: Model) -> int:
    from nnprec.reference.arithmetic import FLOAT64

    graph, outputs = model.graph, set(model.graph.outputs.values())
    given = model.feed(range(min(_DOMAIN_TRIALS, model.evaluations)))
    feed = {index: FLOAT64.lift(x) for index, x in given.items()}
    values = evaluate(graph.nodes, FLOAT64.step, feed, outputs)
    return sum(int(np.isnan(values[index]).sum()) for index in outputs)

"""ONNX models: `reading` parses the file, `support` vets it, and `lowering` builds the graph."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from nnprec.config.file import Config
from nnprec.config.input import InputConfig
from nnprec.engine.model import Model
from nnprec.frontends.onnx.lowering import OnnxLowering
from nnprec.frontends.onnx.network import OnnxNetwork, input_types, keeping_batch, nested_steps
from nnprec.frontends.onnx.pair_sums import clipped_pair_sums
from nnprec.frontends.onnx.quantisation import (
    has_dynamic_scales,
    is_quantised,
    narrowest_codes,
    with_purposes,
    with_real_ports,
)
from nnprec.frontends.onnx.reading import read_network
from nnprec.frontends.onnx.support import check_support
from nnprec.frontends.shared.batching import batched_model
from nnprec.graph.noise import Noise
from nnprec.numerics.arrays import Shape


def load_onnx(
    path: Path, input: InputConfig, seed: int, original: Config | None = None
) -> tuple[Model, list[Path]]:
    """The model, and the files that it was read from."""
    network = read_network(path)
    check_support(network)
    if original:
        network = with_real_ports(network, input.data, original.onnx)
    network = with_purposes(network)
    lowered: dict[int, tuple[OnnxNetwork, Mapping[str, Shape]]] = {}  # by a batch's rows

    def lower(
        shapes: Mapping[str, Shape],
        rows: int,
        noise: Mapping[str, Noise],
        trial: OnnxLowering | None,
    ) -> OnnxLowering:
        source = keeping_batch(network, trial.shape) if trial else network
        lowered[rows] = source, shapes
        return OnnxLowering(source, shapes, rows, noise)

    model = batched_model(
        input_types(network),
        lower,
        input,
        seed,
        str(path),
        shares_scales=has_dynamic_scales(network),
    )
    notes = [*model.assumptions, *network.assumptions]
    if folded := sorted({step.operator for step in nested_steps(network.steps) if step.serialized}):
        notes.append(f"Constants from {', '.join(folded)} come from onnx.reference, not simulated.")
    quantised = is_quantised(network)
    model = replace(
        model,
        name=path.stem,
        assumptions=(*notes,),
        quantised=quantised,
        code_bits=narrowest_codes(network) if quantised else None,
        findings=(*clipped_pair_sums(model, *lowered[model.graph.rows]),),
    )
    return model, network.files

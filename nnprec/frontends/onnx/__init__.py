"""ONNX models: `reading` parses the file, `support` vets it, and `lowering` builds the graph."""

from pathlib import Path

from nnprec.config.input import InputConfig
from nnprec.engine.model import Model
from nnprec.frontends.onnx.batching import build_model
from nnprec.frontends.onnx.reading import read_network
from nnprec.frontends.onnx.support import check_support


def load_onnx(path: Path, input: InputConfig, seed: int) -> tuple[Model, list[Path]]:
    """The model, and the files that it was read from."""
    network = read_network(path)
    check_support(network)
    return build_model(network, input, seed), network.files

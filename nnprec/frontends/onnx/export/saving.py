"""Writes a draft as one file or, past protobuf's limit, with its weights in a second."""

import io
from collections.abc import Sequence
from pathlib import Path

from onnx import TensorProto
from onnx.external_data_helper import set_external_data

from nnprec.files import check_writable, write_atomically
from nnprec.frontends.onnx.export.draft import Draft
from nnprec.frontends.onnx.tensors import element_type

MAX_INLINE_BYTES = 2**31 - 2**28  # the rest is room for the nodes

_ALIGNMENT = 4096  # so that runtimes can map the weights


def save(draft: Draft, target: Path, protected: Sequence[Path]) -> None:
    check_writable(target, protected)
    large = [weight for weight in draft.weights.values() if weight.large]
    apart = sum(w.size * element_type(w.type).itemsize for w in large) > MAX_INLINE_BYTES
    real = target.resolve()
    data_file, data = real.with_name(f"{real.name}.data"), io.BytesIO()

    def stored(name: str) -> TensorProto:
        tensor = draft.weights[name].tensor(name)
        if apart and draft.weights[name].large:
            data.write(bytes(-data.tell() % _ALIGNMENT))
            start = data.tell()
            set_external_data(tensor, data_file.name, start, data.write(tensor.raw_data))
            tensor.ClearField("raw_data")
        return tensor

    content = draft.model(map(stored, draft.weights)).SerializeToString()
    if apart:
        write_atomically(data_file, data.getvalue(), protected)
    write_atomically(target, content, protected)

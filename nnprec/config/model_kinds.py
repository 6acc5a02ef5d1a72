"""Files that people take for a MODEL and that nnprec does not read: what each is, and the way."""

import os
from pathlib import Path

from nnprec.errors import UserError

_OWN_FILE = "give FILE.py:NAME, where NAME is your module or a function that loads it"
_TF2ONNX = "convert it to ONNX: python -m tf2onnx.convert {} --output model.onnx"

# By their endings: what they are, and how to get a model that can be read.
_KINDS = {
    ".pt .pth .pt2 .ptl .torchscript": ("a saved PyTorch model or its weights", _OWN_FILE),
    ".ckpt .tar": ("a training checkpoint", f"for PyTorch, {_OWN_FILE}; otherwise export to ONNX"),
    ".safetensors .bin .msgpack": (
        "a file of weights, with no layers",
        f"for a Hugging Face folder, give hf:FOLDER; otherwise {_OWN_FILE}",
    ),
    ".joblib .pkl .pickle .sav .skops": (
        "a pickled model, such as scikit-learn's",
        f"convert scikit-learn's with skl2onnx.to_onnx; for PyTorch, {_OWN_FILE}",
    ),
    ".keras .h5 .hdf5": (
        "a Keras model",
        'convert it to ONNX: keras.saving.load_model(FILE).export("model.onnx", format="onnx")',
    ),
    ".tflite .lite": ("a TensorFlow Lite model", _TF2ONNX.format("--tflite FILE")),
    ".pb": ("a TensorFlow graph", _TF2ONNX.format("--saved-model FOLDER")),
    ".gguf .ggml": (
        "a model for llama.cpp",
        "give the model that it was made from as hf:NAME, with a recipe such as --dtype q4_0",
    ),
    ".ort .engine .plan .trt .pte .mlmodel .mlpackage .rknn .hef .dlc": (
        "a model that is compiled for one runtime",
        "give the ONNX file or the PyTorch module that it was made from",
    ),
    ".pdmodel .pdiparams": ("a PaddlePaddle model", "convert it to ONNX with paddle2onnx"),
    ".npy .npz .csv .tsv": ("a file of data", "give the model first, and this after --data"),
}


def other_kind(path: Path) -> UserError | None:
    """Only the name is looked at, since most of these are pickles, which can run code."""
    ending = path.suffix.lower()
    found = next((x for endings, x in _KINDS.items() if ending in endings.split()), None)
    if _has(path, "saved_model.pb"):
        found = "a TensorFlow SavedModel", _KINDS[".pb"][1]
    elif _has(path, "config.json") or _has(path, "adapter_config.json"):
        found = "a Hugging Face folder", f"give it as hf:{path}"
    if not found:
        return None
    what, hint = found
    cause = f"this is {what}, and MODEL must be a YAML or ONNX file, FILE.py:NAME or hf:NAME"
    return UserError(cause, place=str(path), hint=hint)


def _has(folder: Path, name: str) -> bool:
    return os.path.isfile(folder / name)  # noqa: PTH113 (Path's raises on a name that is too long)

"""Downloads or exports the real models, each as build/models/NAME.onnx with NAME.npz inputs.

Usage: python -m benchmarks.models [NAME ...]
"""

import shutil
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from skl2onnx import to_onnx
from sklearn.datasets import load_breast_cancer, load_sample_images
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn

FOLDER = Path(__file__).resolve().parent.parent / "build" / "models"

SENTENCES = [
    "The ferry left the harbour before the fog had lifted.",
    "Add the flour slowly, or the sauce will turn lumpy.",
    "Nobody could remember who had planted the old pear tree.",
    "Interest rates rose again in the third quarter of the year.",
    "She tuned the cello twice and then began to play.",
    "A small rounding error can grow through a deep network.",
    "Is the museum open on Monday mornings?",
    "The children built a dam of stones across the stream, and it held until evening.",
]

Inputs = dict[str, np.ndarray]


def tokens(repository: str, names: list[str]) -> Inputs:
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer(SENTENCES, padding="max_length", max_length=24, return_token_type_ids=True)
    return {name: np.array(batch[name], np.int64) for name in names}


def export(module: nn.Module, inputs: Inputs, output: str, axes: list[str], path: Path) -> None:
    """With the TorchScript exporter, whose node names spell out the module path."""
    torch.onnx.export(
        module.eval(),
        tuple(map(torch.from_numpy, inputs.values())),
        path,
        input_names=list(inputs),
        output_names=[output],
        dynamic_axes={name: dict(enumerate(axes)) for name in [*inputs, output]},
        opset_version=17,
        dynamo=False,
    )


class FirstOutput(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=input_ids, attention_mask=attention_mask)[0]


def language_model(kind: str, repository: str, output: str, path: Path) -> Inputs:
    load = getattr(transformers, kind).from_pretrained
    model = load(repository, attn_implementation="eager", dtype=torch.float32)
    model.config.use_cache = False
    inputs = tokens(repository, ["input_ids", "attention_mask"])
    export(FirstOutput(model), inputs, output, ["batch", "length"], path)
    return inputs


def whisper_encoder(path: Path) -> Inputs:
    """The clip is a rising tone, as the model's own front end hears it."""
    repository = "openai/whisper-tiny"
    model = transformers.WhisperModel.from_pretrained(repository, attn_implementation="eager")
    seconds = np.arange(30 * 16_000) / 16_000
    hear = transformers.WhisperFeatureExtractor.from_pretrained(repository)
    clip = hear(np.sin(200 * seconds**2), sampling_rate=16_000, return_tensors="np")
    inputs = {"input_features": clip["input_features"]}
    export(model.encoder, inputs, "hidden", ["batch"], path)
    return inputs


def minilm(path: Path) -> Inputs:
    repository = "Xenova/all-MiniLM-L6-v2"
    shutil.copyfile(hf_hub_download(repository, "onnx/model.onnx"), path)
    return tokens(repository, ["input_ids", "attention_mask", "token_type_ids"])


class ResidualBlock(nn.Module):
    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        stride = width // channels
        self.conv1 = nn.Conv2d(channels, width, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(width)
        projection = nn.Conv2d(channels, width, 1, stride, bias=False), nn.BatchNorm2d(width)
        self.downsample = nn.Sequential(*projection) if stride > 1 else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        inner = self.bn1(self.conv1(x)).relu()
        return (self.bn2(self.conv2(inner)) + self.downsample(x)).relu()


class ResNet18(nn.Module):
    """Named as timm's weights are. timm itself would bring in torchvision."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.act1 = nn.ReLU()
        self.maxpool = nn.MaxPool2d(3, 2, 1)
        for stage, width in enumerate([64, 128, 256, 512], 1):
            blocks = ResidualBlock(max(width // 2, 64), width), ResidualBlock(width, width)
            self.add_module(f"layer{stage}", nn.Sequential(*blocks))
        self.global_pool = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.fc = nn.Linear(512, 1000)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for stage in self.children():
            x = stage(x)
        return x


def photographs(tiles: int = 1) -> np.ndarray:
    """scikit-learn's two sample images: the central square, at 224 x 224, normalised.

    Each may first be cut into `tiles` x `tiles` squares.
    """
    images = torch.from_numpy(np.stack(load_sample_images().images)).permute(0, 3, 1, 2) / 255
    height, width = images.shape[2:]
    squares = images.narrow(3, (width - height) // 2, height)
    side = height // tiles
    squares = squares.unfold(2, side, side).unfold(3, side, side).movedim(1, 3).flatten(0, 2)
    small = nn.functional.interpolate(squares, 224, mode="bilinear", antialias=True)
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return ((small - mean) / deviation).contiguous().numpy()


def trained_resnet18() -> ResNet18:
    model = ResNet18()
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return model


def resnet18(path: Path) -> Inputs:
    inputs = {"image": photographs()}
    export(trained_resnet18(), inputs, "logits", ["batch"], path)
    return inputs


def breast_cancer(path: Path, *, scaled: bool) -> Inputs:
    features, labels = load_breast_cancer(return_X_y=True)
    features = features.astype(np.float32)
    classifier = MLPClassifier((64, 32), max_iter=1000, random_state=0)
    pipeline = make_pipeline(*[StandardScaler()] * scaled, classifier).fit(features, labels)
    path.write_bytes(to_onnx(pipeline, features[:1], target_opset=17).SerializeToString())
    return {"X": features}


MODELS: dict[str, Callable[[Path], Inputs]] = {
    "minilm": minilm,
    "t5-small": partial(language_model, "T5EncoderModel", "google-t5/t5-small", "hidden"),
    "resnet18": resnet18,
    "distilgpt2": partial(language_model, "GPT2LMHeadModel", "distilbert/distilgpt2", "logits"),
    "cancer-unscaled": partial(breast_cancer, scaled=False),
    "cancer-scaled": partial(breast_cancer, scaled=True),
    "bert-base": partial(language_model, "BertModel", "google-bert/bert-base-uncased", "hidden"),
    "smollm2": partial(
        language_model, "LlamaForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct", "logits"
    ),
    "whisper-tiny": whisper_encoder,
}
ON_REQUEST = {"bert-base", "smollm2", "whisper-tiny"}


def fetch(name: str) -> tuple[Path, Path]:
    """The model and its inputs, made now unless they are there already."""
    model, data = FOLDER / f"{name}.onnx", FOLDER / f"{name}.npz"
    if not model.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
            draft = Path(scratch) / model.name
            np.savez(data, **MODELS[name](draft))
            draft.replace(model)
    return model, data


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(MODELS):
        sys.exit(f"unknown model {', '.join(sorted(unknown))}; choose from {', '.join(MODELS)}")
    for name in sys.argv[1:] or [name for name in MODELS if name not in ON_REQUEST]:
        print(*fetch(name), flush=True)

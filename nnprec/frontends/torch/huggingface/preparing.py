"""What a transformers model takes and gives, whether `hf:` loaded it or the user did."""

import copy
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers.models.auto import modeling_auto

from nnprec.config.input import InputConfig
from nnprec.engine.model import Model, OutputKind
from nnprec.errors import UserError
from nnprec.frontends.shared.batching import InputType
from nnprec.frontends.torch.huggingface.hub import load_tokenizer, runtime_notes
from nnprec.frontends.torch.huggingface.sentences import OUTPUT, longest_sentence
from nnprec.frontends.torch.huggingface.tokenizing import TokenSamples, tokenized
from nnprec.frontends.torch.model.user_model import TorchModel, input_types, parameters_of
from nnprec.numerics.arrays import Array
from nnprec.reference.sequences import DECODER_MASK_INPUT, MASK_INPUT
from nnprec.results import InputOrigin, Note

TOKENS, DECODER_TOKENS = "input_ids", "decoder_input_ids"
_ARRAY_ENDINGS = ".npy", ".npz", ".safetensors"
_ENCODER_STATE = "encoder_last_hidden_state"
_LOGITS = "logits", "prediction_logits", "seq_relationship_logits"
_EMBEDDINGS = "last_hidden_state", "pooler_output", "_embeds", OUTPUT


@dataclass(frozen=True)
class Prepared:
    """A model that is ready to be traced."""

    model: TorchModel
    input: InputConfig  # with any text as arrays of tokens
    types: Mapping[str, InputType]
    unused: list[str]  # arrays that no argument takes
    notes: list[Note]
    reads_text: bool


def prepare(model: TorchModel, config: InputConfig) -> Prepared:
    module: Any = model.function
    takes, notes = parameters_of(model), list[Note]()
    model = replace(model, fixed={"use_cache": False} if "use_cache" in takes else {})
    if config.text_key and TOKENS not in takes:
        cause = f"the model takes '{module.main_input_name}', and not text"
        raise config.mistake(config.text_key, cause, "give arrays with --data, by argument name")
    if TOKENS in takes and isinstance(config.data, Path) and config.data.suffix.lower() == ".txt":
        raise config.mistake("data", "this option takes arrays", "give text with --text")
    drawn = config.data is None and (config.shape is not None or module.main_input_name != TOKENS)
    if reads_text := bool(config.text_key) or (config.data is None and not drawn):
        model, config, notes = _with_text(model, config)
    types, unused = input_types(model, config)
    if reads_text and MASK_INPUT in unused:  # a recurrence takes none, but the figures need it
        types, unused = {**types, MASK_INPUT: types[TOKENS]}, []
    types = {name: _typed(name, x, module) for name, x in types.items()}
    decodes = types.keys() & {DECODER_TOKENS, "decoder_inputs_embeds", "labels"}
    if module.config.is_encoder_decoder and DECODER_TOKENS in takes and not decodes:
        start = torch.tensor([[_start_token(module, model.place)]])
        model = replace(model, fixed={**model.fixed, DECODER_TOKENS: start})
        notes.append(f"The decoder was given only its start token; `{DECODER_TOKENS}` gives more.")
    return Prepared(model, config, types, unused, notes, reads_text)


def described(found: Model, prepared: Prepared) -> Model:
    """With what its outputs hold, and with the text in place of the arrays made from it."""
    module: Any = prepared.model.function
    # Only the decoder reads the encoder's state, so the decoder's output tells what it has lost.
    outputs = {name: x for name, x in found.graph.outputs.items() if name != _ENCODER_STATE}
    graph = replace(found.graph, outputs=outputs or found.graph.outputs)
    shapes = {name: graph.nodes[index].shape for name, index in graph.outputs.items()}
    # In an image's four axes, the classes or features are not the last.
    vectors = [name for name, shape in shapes.items() if 1 < len(shape) < 4 and shape[-1] > 1]
    vectors = [] if found.step else vectors
    tokens = _predicted_input(module)
    rest = [
        x for x in found.assumptions if not (prepared.reads_text and isinstance(x, InputOrigin))
    ]
    return replace(
        found,
        graph=graph,
        output_kinds={name: kind for name in vectors if (kind := _kind(name, module.config))},
        tokens=tokens if tokens in graph.inputs else None,
        assumptions=(*prepared.notes, *rest, *runtime_notes(module)),
        text=("given" if prepared.input.text else "own") if prepared.reads_text else None,
    )


def _with_text(
    model: TorchModel, config: InputConfig
) -> tuple[TorchModel, InputConfig, list[Note]]:
    module: Any = model.function
    if config.shape is not None:
        raise config.mistake("shape", "text has its own shape", "`tokens` sets a sample's length")
    tokenizer = load_tokenizer(module, model.place)
    samples = tokenized(config.text, tokenizer, _longest(module, tokenizer), config)
    pad = _pad_token(module, tokenizer, samples)
    model = _knowing_pad(model, pad)
    arrays = {"data": _arrays(model, samples, pad, samples.width)}
    if isinstance(other := config.calibration, Path) and other.suffix.lower() not in _ARRAY_ENDINGS:
        length = config.tokens and samples.width
        whole = config.model_copy(update={"samples": None, "tokens": length})
        lines = tokenized(other, tokenizer, samples.width, whole)
        arrays["calibration"] = _arrays(model, lines, pad, samples.width)
    notes = [*samples.notes]
    if DECODER_TOKENS in arrays["data"]:
        notes.append("The decoder was given the same text, one place behind its start token.")
    return model, config.model_copy(update={**arrays, "samples": None}), notes


def _arrays(model: TorchModel, samples: TokenSamples, pad: int, width: int) -> dict[str, Array]:
    module: Any = model.function
    takes, (tokens, mask) = parameters_of(model), samples.padded(pad, width)
    if (largest := tokens.max()) >= (rows := _vocabulary(module) or sys.maxsize):
        cause = f"its tokenizer gives the token {largest:,}, but the model has only {rows:,}"
        raise UserError(cause, place=model.place)
    if MASK_INPUT not in takes and not _predicted_input(module):
        if mask.all():
            return {TOKENS: tokens}
        cause = f"the model takes no {MASK_INPUT}, so padding would change its results"
        hint = "cut the text with --tokens, and leave out the short last piece with --samples"
        raise UserError(cause, place=model.place, hint=hint)
    arrays = {TOKENS: tokens, MASK_INPUT: mask}
    if module.config.is_encoder_decoder and DECODER_TOKENS in takes:
        shifted = np.insert(tokens[:, :-1], 0, _start_token(module, model.place), 1)
        arrays |= {DECODER_TOKENS: shifted, DECODER_MASK_INPUT: mask}
    return arrays


def _typed(name: str, given: InputType, module: Any) -> InputType:
    """Tokens and sound have one axis, so that a lone sequence is not taken for many samples."""
    if name in (TOKENS, DECODER_TOKENS):
        limit = _vocabulary(module) if name == TOKENS else None
        return InputType(np.dtype(np.int64), (None, None), limit)
    return replace(given, shape=(None, None)) if name == "input_values" else given


def _vocabulary(module: Any) -> int | None:
    """The rows of the table of tokens, which may be more than the configuration says."""
    try:
        return getattr(module.get_input_embeddings(), "num_embeddings", None)
    except NotImplementedError:
        return None


def _longest(module: Any, tokenizer: Any) -> int:
    config = module.config.get_text_config()
    limits = [tokenizer.model_max_length, getattr(config, "max_position_embeddings", None)]
    limits.append(longest_sentence(module))
    for path, table in module.named_modules():  # RoBERTa's positions start after its pad token
        if path.endswith("position_embeddings") and getattr(table, "padding_idx", None):
            limits.append(len(table.weight) - table.padding_idx - 1)
    return int(min([sys.maxsize, *(x for x in limits if isinstance(x, int | float) and x > 0)]))


def _pad_token(module: Any, tokenizer: Any, samples: TokenSamples) -> int:
    """The model's own. Otherwise one that ends no sample, where it would pass for padding."""
    rows = range(_vocabulary(module) or len(tokenizer))
    own = getattr(module.config.get_text_config(), "pad_token_id", None)
    if isinstance(own, int) and own in rows:
        return own
    ends = {row[-1] for row in samples.rows}
    usual = [x for x in (tokenizer.pad_token_id, tokenizer.eos_token_id) if x and x in rows]
    return next((x for x in (*usual, *rows) if x not in ends), 0)


def _knowing_pad(model: TorchModel, pad: int) -> TorchModel:
    """A classifier finds a sample's last token by the pad token. Only a copy is told."""
    module: Any = copy.copy(model.function)
    module.config = copy.deepcopy(module.config)
    module.config.get_text_config().pad_token_id = pad
    return replace(model, function=module)


def _start_token(module: Any, place: str) -> int:
    configs = module.config, getattr(module, "generation_config", None)
    for key in ("decoder_start_token_id", "bos_token_id", "pad_token_id"):
        for config in configs:
            if isinstance(token := getattr(config, key, None), int):
                return token
    hint = f"give `{DECODER_TOKENS}` with --data"
    raise UserError("the model names no token for its decoder to start on", place=place, hint=hint)


def _predicted_input(module: Any) -> str | None:
    """None where the class does not settle it, as BERT's does not. Then an experiment does."""
    if module.config.is_encoder_decoder:
        return DECODER_TOKENS if module.can_generate() else None
    classes = {each.__name__ for each in type(module).__mro__}
    two_way = module.config.model_type in {
        *modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
        "xlnet",
    }
    if two_way or classes.isdisjoint(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()):
        return None
    parts = module.config, *module.modules()
    return TOKENS if all(getattr(x, "is_causal", True) for x in parts) else None


def _kind(output: str, config: Any) -> OutputKind | None:
    if output in _LOGITS:  # no softmax follows a regression, or labels that are independent
        problem = getattr(config, "problem_type", None)
        return "logits" if problem in (None, "single_label_classification") else None
    return "embedding" if output.endswith(_EMBEDDINGS) else None

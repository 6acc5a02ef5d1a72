"""Loads `hf:` and GGUF models with transformers' own classes, and never a repository's code."""

import copy
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial, reduce
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.modeling_utils import load_state_dict

from nnprec.config.file import HubName
from nnprec.errors import UserError, listed, require
from nnprec.frontends.torch.huggingface.classes import model_class, named_class, other_class
from nnprec.frontends.torch.huggingface.dequantising import RECIPE_HINT
from nnprec.frontends.torch.huggingface.repository import (
    ADAPTER_CONFIG,
    CONFIG,
    Repository,
    hub_refusal,
    read_json,
)
from nnprec.frontends.torch.huggingface.sentences import encoder_and_head
from nnprec.frontends.torch.huggingface.stored import (
    checkpoint_of,
    note_storage,
    transposed_weights,
)
from nnprec.frontends.torch.model.borrowing import quiet
from nnprec.frontends.torch.model.user_model import TorchModel

_TOKENS_HINT = "give its tokens with --data, as `input_ids`"
_SOURCES = "nnprec_sources"  # a module's attribute, since `name_or_path` names only a base model
_GGUF_PARTS = "nnprec_gguf_parts"  # an attribute too
# The methods of quantisation that are read, with the package that each needs.
_METHODS = {
    "awq": "compressed_tensors",
    "bitsandbytes": "bitsandbytes",
    "compressed-tensors": "compressed_tensors",
    "gptq": "compressed_tensors",
    "torchao": "torchao",
}
# In the order in which transformers looks for them.
_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_ADAPTER_WEIGHTS = "adapter_model.safetensors", "adapter_model.bin"
# A configuration may name kernels on the Hub, which are remote code too.
_NO_REMOTE_CODE = {
    "trust_remote_code": False,
    "use_kernels": False,
    "attn_implementation": None,
    "experts_implementation": None,
}
# PEFT saves DoRA's magnitudes under a shorter name, which transformers would pass over.
_DORA_KEYS = {r"(lora_magnitude_vector\.default)$": r"\1.weight"}


def load_hub(source: HubName, seed: int) -> tuple[TorchModel, list[str]]:
    """The model, and notes for the report."""
    place = str(source)
    with _loading("the model", place, source.name):
        whole = Repository.opened(source.name, place)
        own, head = encoder_and_head(whole, place)
        adapter = own.read(ADAPTER_CONFIG)
        base = own if adapter is None else _base_of(own, adapter, place)
        config = _config(base, place)
        kind = model_class(config, adapter, head is not None, place)
        added = {} if adapter is None else _stored_tensors(own, _ADAPTER_WEIGHTS)
        _fit_labels(config, added)
        stored = _stored_tensors(base, _WEIGHTS) | added
        stored |= head.state_dict(prefix="sentence.") if head else {}

        def load(dtype: Any) -> tuple[Any, Any]:
            return _pretrained(kind, own.name, config, dtype, seed, adapter is not None)

        quantisation = getattr(config, "quantization_config", None) or {}
        if quantisation.get("quant_method") in ("gptq", "awq") and adapter is None:
            module, found = _unpacked(kind, base, config, place)
        else:
            module, found = load("auto")
        if quantisation:
            _refuse_misfit(found, place)
        elif wider := _type_that_holds(stored, module):
            del module
            module, found = load(wider)
        notes = _fit_of_weights(module, found, adapter is not None, place) + other_class(module)
        if adapter is not None:
            on = "the model beside it" if base == own else base.name
            notes.append(f"The PEFT adapter was applied to {on}, and was not merged.")
        if head:
            head.to(module.dtype).attach(module)
            notes.append("The output is the embedding that Sentence Transformers pools.")
    setattr(module, _SOURCES, [*dict.fromkeys([own, base, whole])])
    name = Path(whole.name).resolve().name if whole.is_local else whole.name
    types = cache(partial(_loaded_types, module))
    return TorchModel(module, name, place, loaded_types=types), notes


def load_gguf(path: Path) -> TorchModel:
    from nnprec.frontends.torch.huggingface.gguf_model import GgufModel  # which needs gguf

    with _loading("the model", str(path), str(path)):
        model = GgufModel.opened(path)
        module = model.module()
    setattr(module, _GGUF_PARTS, model.file.parts)
    types = cache(partial(_loaded_types, module))
    return TorchModel(module, model.file.name, str(path), loaded_types=types)


def runtime_notes(module: Any) -> list[str]:
    """Of what the program that serves such a file does besides."""
    if not hasattr(module, _GGUF_PARTS) or checkpoint_of(module).code_bits is None:
        return []
    return ["llama.cpp may also round activations to 8 bits, which is not simulated."]


def load_tokenizer(module: Any, place: str) -> Any:
    """The one that is stored with the model. An adapter's own comes before its base model's."""
    if parts := getattr(module, _GGUF_PARTS, None):
        from nnprec.frontends.torch.huggingface.gguf_model import gguf_tokenizer

        with _loading("its tokenizer", place, place, _TOKENS_HINT):
            return gguf_tokenizer(parts[0])
    sources = _sources(module)
    with _loading("its tokenizer", place, sources[0].name, _TOKENS_HINT):
        source = next((x for x in sources[:-1] if x.file("tokenizer_config.json")), None)
        if name := source.name if source else module.name_or_path:
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            # Where the vocabulary is missing, transformers makes up an empty one.
            files = {*tokenizer.vocab_files_names.values()}
            if not files or {*files, "tokenizer.json"} & {x.name for x in model_files(module)}:
                return tokenizer
    raise UserError("the model has no tokenizer", place=place, hint=_TOKENS_HINT)


def model_files(module: Any) -> list[Path]:
    """In the folders that it was loaded from, which may be in the Hub's cache."""
    if parts := getattr(module, _GGUF_PARTS, None):
        return [*parts]
    return [file for source in _sources(module) for file in source.files()]


def _sources(module: Any) -> Sequence[Repository]:
    return getattr(module, _SOURCES, [Repository(module.name_or_path)])


def _check_quantisation(config: Mapping[str, Any], place: str) -> None:
    """Before transformers sees it, which may fetch a kernel for a method, or pass over one."""
    parts = (config, *(part for part in config.values() if isinstance(part, Mapping)))
    if not any(part.get("quantization_config") or part.get("quantization") for part in parts):
        return
    keys = config.get("quantization_config") or {}
    if (method := keys.get("quant_method")) not in [*_METHODS]:
        by = f"'{method}'" if method else "a method"
        cause = f"this checkpoint is quantised by {by}, which nnprec does not read"
        raise UserError(
            cause, place=place, hint=f"it reads {listed([*_METHODS])}; or {RECIPE_HINT}"
        )
    if keys.get("transform_config") or keys.get("kv_cache_scheme"):
        what = "rotates its values" if keys.get("transform_config") else "has scales for its cache"
        raise UserError(f"this checkpoint {what}, which nnprec does not follow", place=place)
    require("quantised", f"reading {method} checkpoints", place, _METHODS[method])


@contextmanager
def _loading(what: str, place: str, name: str, hint: str | None = None) -> Iterator[None]:
    try:
        with quiet():
            yield
    except (UserError, MemoryError):
        raise
    except Exception as error:  # a damaged file can raise anything
        if refusal := hub_refusal(error, place):
            raise refusal from None
        said = " ".join(str(error).split())
        if "trust_remote_code" in said:
            raise _needs_remote_code(what, place) from None
        for file in Repository(name).files():  # transformers seldom says which it cannot parse
            if file.suffix == ".json":
                read_json(file)
        cause = f"{what} cannot be loaded: {type(error).__name__}: {said[:300]}"
        raise UserError(cause.removesuffix(": "), place=place, hint=hint) from None


def _needs_remote_code(what: str, place: str) -> UserError:
    cause = f"{what} needs code from its repository, which nnprec never runs"
    hint = "if you trust that code, load the model in a file of your own, and give FILE.py:NAME"
    return UserError(cause, place=place, hint=hint)


def _base_of(own: Repository, adapter: Mapping[str, Any], place: str) -> Repository:
    """Without peft, transformers would pass over an adapter in silence."""
    require("torch", "reading a PEFT adapter", place, "peft")
    if own.is_local and own.file(CONFIG):
        return own
    if not (name := adapter.get("base_model_name_or_path")):
        raise UserError(f"its {ADAPTER_CONFIG} names no base model", place=place)
    return Repository.opened(name, f"{place}, base model '{name}'")


def _config(source: Repository, place: str) -> Any:
    if not (file := source.file(CONFIG)):
        hint = "it should be one that `save_pretrained` wrote; name a GGUF file without hf:"
        raise UserError(f"the folder has no {CONFIG}, and so no model", place=place, hint=hint)
    written, _ = transformers.PreTrainedConfig.get_config_dict(file.parent)
    _check_quantisation(written, place)
    if written.get("model_type") == "timm_wrapper":
        require("timm", "reading timm models", place)
    if written.get("auto_map") and not all(map(named_class, written.get("architectures") or ())):
        raise _needs_remote_code("the model", place)
    config = transformers.AutoConfig.from_pretrained(file.parent, trust_remote_code=False)
    if config.model_type == "timm_wrapper" and config.model_args:
        config.model_args.pop("num_classes", None)  # transformers would pass it a second time
    if not written.get("quantization_config"):  # whose codes have no type to keep
        config.dtype = None  # so that the weights keep their file's type, and are only mapped
    config.return_dict, config.output_hidden_states, config.output_attentions = True, False, False
    return config


def _fit_labels(config: Any, adapter: Mapping[str, Any]) -> None:
    """An adapter's file is the only record of how many classes its own head has."""
    for name, tensor in adapter.items():
        if re.search(r"\.(classifier|score)(\.out_proj)?\.weight$", name):
            config.num_labels = len(tensor)


def _pretrained(
    kind: Any, name: str, config: Any, dtype: Any, seed: int, adapted: bool
) -> tuple[Any, Any]:
    """The module, and how the weights of its checkpoint, or else of its adapter, fitted."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)  # `torch.manual_seed` would reset the GPUs' too
        module, found = kind.from_pretrained(
            name,
            config=config,
            dtype=dtype,
            output_loading_info=True,
            ignore_mismatched_sizes=not adapted,  # its own refusal would point to a log
            key_mapping=_DORA_KEYS if adapted else None,
            **_NO_REMOTE_CODE,
        )
    return module, found


def _unpacked(kind: Any, source: Repository, config: Any, place: str) -> tuple[Any, Any]:
    """As `_pretrained`, for GPTQ and AWQ. The module has the dequantised weights."""
    from nnprec.frontends.torch.huggingface.packed import unpacked

    keys = config.quantization_config
    del config.quantization_config
    state, tensors = unpacked(_stored_tensors(source, _WEIGHTS, "cpu"), keys, place)
    with torch.device("meta"):
        empty = (getattr(kind, "from_config", None) or kind._from_config)(config)
    if stray := sorted(tensors.keys() - empty.state_dict().keys()):
        cause = f"a {type(empty).__name__} has no dense layer for {listed(stray, 1)}"
        raise UserError(cause, place=place)
    for name in tensors.keys() & transposed_weights(empty):
        state[name], tensors[name] = state[name].T, replace(tensors[name], transposed=True)
    module, found = type(empty).from_pretrained(
        None,
        config=config,
        state_dict=state,
        dtype=config.dtype or torch.float16,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
        **_NO_REMOTE_CODE,
    )
    module.name_or_path = source.name
    note_storage(module, tensors)
    # AutoGPTQ saves a bias of zeros for a layer that has none.
    used = (x for x in found["unexpected_keys"] if x not in state or state[x].any())
    return module, {**found, "unexpected_keys": [*used]}


def _refuse_misfit(found: Mapping[str, Any], place: str) -> None:
    """A scale that is passed over, or is drawn, would be taken for the checkpoint's own loss."""
    if stray := sorted(found["missing_keys"]):
        raise UserError(f"this quantised checkpoint lacks {listed(stray, 3)}", place=place)
    if stray := sorted(found["unexpected_keys"]):
        cause = f"nnprec cannot tell how this quantised checkpoint applies {listed(stray, 3)}"
        raise UserError(cause, place=place)


def _stored_tensors(source: Repository, names: Sequence[str], to: str = "meta") -> dict[str, Any]:
    """By default, only their shapes and types. transformers would take a file that the Hub
    refuses for one that does not exist, so they are fetched here first.
    """
    if not (main := next(filter(None, map(source.file, names)), None)):
        return {}
    shards = {*read_json(main)["weight_map"].values()} if main.suffix == ".json" else {main.name}
    files = filter(None, map(source.file, sorted(shards)))
    parts = (load_state_dict(str(file), map_location=to) for file in files)
    return {name: tensor for part in parts for name, tensor in part.items()}


def _type_that_holds(stored: Mapping[str, Any], module: Any) -> Any:
    """None if nothing was rounded. transformers loads in one type, though a file may mix several.

    A tensor that was renamed on the way is taken to have the module's own type.
    """
    prefix = f"{module.base_model_prefix}."
    own = {name.removeprefix(prefix): x.dtype for name, x in module.state_dict().items()}
    types = {
        (own.get(name.removeprefix(prefix), module.dtype), tensor.dtype)
        for name, tensor in stored.items()
        if torch.is_tensor(tensor) and tensor.is_floating_point() and tensor.itemsize > 1
        if not name.endswith("inv_freq")  # old files have this table, which is never loaded
    }
    wider = {torch.promote_types(*x) for x in types if torch.promote_types(*x) != x[0]}
    return reduce(torch.promote_types, wider, module.dtype) if wider else None


def _fit_of_weights(module: Any, found: Mapping[str, Any], adapted: bool, place: str) -> list[str]:
    for name, stored, wanted in sorted(found["mismatched_keys"]):
        cause = f"'{name}' has the shape {list(stored)}, but {CONFIG} makes it {list(wanted)}"
        raise UserError(cause, place=place)
    missing, kind = sorted(found["missing_keys"]), type(module).__name__
    if adapted and (stray := missing or sorted(found["unexpected_keys"])):
        cause = f"the adapter's weights do not fit a {kind}: {listed(stray, 1)}"
        raise UserError(cause, place=place)
    if {*missing} >= {name for name, _ in module.named_parameters()}:
        raise UserError(f"the checkpoint has none of the weights of a {kind}", place=place)
    notes = []
    if missing:
        drawn = listed(missing, 3)
        notes.append(f"Weights that the checkpoint lacks were drawn from the seed: {drawn}.")
    if not module.config.architectures and (unused := sorted(found["unexpected_keys"])):
        notes.append(f"{CONFIG} names no class, and a {kind} does not use {listed(unused, 3)}.")
    return notes


def _loaded_types(root: Any, dtype: Any) -> dict[str, Any]:
    """The types that `from_pretrained(dtype=...)` gives the tensors, which `to` would not, by name.

    Each gets the type that the model's code makes it in, or else float32.
    """
    types: dict[str, Any] = {}
    for path, module in _outermost(root, ""):
        with torch.device("meta"):
            built = type(module)._from_config(copy.deepcopy(module.config), dtype=dtype)
        made = dict(built.named_buffers(remove_duplicate=False)) | built.state_dict()
        types |= {path + name: tensor.dtype for name, tensor in made.items()}
        for glob in built._get_dtype_plan(dtype):
            wide = filter(re.compile(glob.replace("*", ".*")).search, module.state_dict())
            types |= {path + name: torch.float32 for name in wide}
    return types


def _outermost(module: Any, path: str) -> list[tuple[str, Any]]:
    if isinstance(module, transformers.PreTrainedModel):
        return [(path, module)]
    return [
        x for name, child in module.named_children() for x in _outermost(child, f"{path}{name}.")
    ]

"""Loads `hf:NAME` or `hf:FOLDER` with transformers' own classes, and never a repository's code."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

from nnprec.config.module import HubName
from nnprec.data.checkpoints import open_checkpoint
from nnprec.errors import UserError, listed
from nnprec.files import reading
from nnprec.frontends.shared.dtypes import is_float
from nnprec.frontends.torch.exporting import quiet
from nnprec.frontends.torch.kernels import numpy_type
from nnprec.frontends.torch.model import TorchModel

TOKENS_HINT = "give its tokens with --data, as `input_ids`"
_CONFIG = "config.json"
# Not simply all, since a report may well be kept in the model's folder.
_MODEL_FILES = """
    *config.json *.index.json *.safetensors *.bin *.model tokenizer* vocab* merges.txt
    *_tokens.json *_tokens_map.json chat_template* modules.json normalizer.json README.md
"""
# A configuration may name kernels on the Hub, which are remote code too.
_NO_REMOTE_CODE = {
    "trust_remote_code": False,
    "use_kernels": False,
    "attn_implementation": None,
    "experts_implementation": None,
}


def load_hub(source: HubName, seed: int) -> tuple[TorchModel, list[str]]:
    """The model, and notes for the report."""
    place, local = str(source), Path(source.name).is_dir()
    name = source.name if local else source.name.replace("\\", "/")  # as Windows spells a path
    with _loading("the model", place, name):
        folder = Path(name) if local else _fetched_folder(name, place)
        kind, config = _class_and_config(folder, place)
        module, found = _pretrained(kind, name, config, "auto", seed)
        if _was_rounded(module, folder):
            del module
            module, found = _pretrained(kind, name, config, torch.float32, seed)
    model = TorchModel(module, folder.resolve().name if local else name, place)
    return model, _drawn_weights(module, found, place)


def load_tokenizer(module: Any, place: str) -> Any:
    """The one that is stored with the model."""
    if name := module.name_or_path:
        with _loading("its tokenizer", place, name, TOKENS_HINT):
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        # Where the vocabulary is missing, transformers makes up an empty one.
        files = {*tokenizer.vocab_files_names.values()}
        if not files or {*files, "tokenizer.json"} & {x.name for x in model_files(module)}:
            return tokenizer
    raise UserError("the model has no tokenizer", place=place, hint=TOKENS_HINT)


def model_files(module: Any) -> list[Path]:
    """In the folder that it was loaded from, which may be in the Hub's cache."""
    return _files_of(module.name_or_path)


def _files_of(name: str) -> list[Path]:
    folder = Path(name) if name and Path(name).is_dir() else _cached_folder(name)
    patterns = _MODEL_FILES.split()
    return sorted({file for x in patterns for file in folder.glob(x)}) if folder else []


def refuse_quantised(config: Mapping[str, Any], place: str) -> None:
    parts = (config, *(part for part in config.values() if isinstance(part, Mapping)))
    if any(part.get("quantization_config") or part.get("quantization") for part in parts):
        hint = "name the model that it was made from, with a recipe such as --dtype int8"
        raise UserError("this checkpoint is quantised", place=place, hint=hint)


@contextmanager
def _loading(what: str, place: str, name: str, hint: str | None = None) -> Iterator[None]:
    try:
        with quiet():
            yield
    except (UserError, MemoryError):
        raise
    except Exception as error:  # a damaged file can raise anything
        said = " ".join(str(error).split())
        if "trust_remote_code" in said:
            raise _needs_remote_code(what, place) from None
        _check_json(name)
        cause = f"{what} cannot be loaded: {type(error).__name__}: {said[:300]}"
        raise UserError(cause.removesuffix(": "), place=place, hint=hint) from None


def _check_json(name: str) -> None:
    """transformers seldom says which file it could not parse."""
    for file in (file for file in _files_of(name) if file.suffix == ".json"):
        try:
            with reading(file) as content:
                json.loads(content.read().decode())
        except ValueError as error:
            hint = "it must be UTF-8, with no byte-order mark"
            raise UserError(f"not valid JSON: {error}", place=str(file), hint=hint) from None


def _needs_remote_code(what: str, place: str) -> UserError:
    cause = f"{what} needs code from its repository, which nnprec never runs"
    hint = "if you trust that code, load the model in a file of your own, and give FILE.py:NAME"
    return UserError(cause, place=place, hint=hint)


def _fetched_folder(name: str, place: str) -> Path:
    """The model's folder in the cache. So far it may hold only the configuration."""
    if Path(name).exists():
        raise UserError("this is a file", place=place, hint="name the model's folder")
    try:
        return Path(hf_hub_download(name, _CONFIG)).parent
    except errors.HFValidationError:
        cause, hint = "there is no such folder", "a model on the Hub is named OWNER/MODEL"
    except errors.GatedRepoError:
        cause, hint = "this model is gated", "accept its terms on the Hub, and run: hf auth login"
    except errors.LocalEntryNotFoundError:
        cause = "there is no such folder or cached model, and the Hub did not send one"
        hint = "check the name, the network and HF_HUB_OFFLINE"
    except errors.EntryNotFoundError:
        cause, hint = f"the repository has no {_CONFIG}", "it must be a model for transformers"
    except errors.HfHubHTTPError:
        cause = "there is no such folder, and no such model on the Hub"
        hint = "for a private one, run: hf auth login"
    raise UserError(cause, place=place, hint=hint)


def _cached_folder(name: str) -> Path | None:
    with suppress(errors.HFValidationError):
        if isinstance(config := try_to_load_from_cache(name, _CONFIG), str):
            return Path(config).parent
    return None


def _class_and_config(folder: Path, place: str) -> tuple[Any, Any]:
    if not (folder / _CONFIG).is_file():
        hint = "it should be one that `save_pretrained` wrote"
        raise UserError(f"the folder has no {_CONFIG}, and so no model", place=place, hint=hint)
    written, _ = transformers.PreTrainedConfig.get_config_dict(folder)
    refuse_quantised(written, place)
    name = (written.get("architectures") or ["AutoModel"])[0]
    kind = getattr(transformers, name, None)
    is_model = isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)
    if not (is_model or name == "AutoModel"):
        if written.get("auto_map"):
            raise _needs_remote_code("the model", place)
        cause = f"transformers {transformers.__version__} has no model class '{name}'"
        raise UserError(cause, place=place, hint="a newer version may have it")
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    config.dtype = None  # so that the weights keep their file's type, and are only mapped
    config.return_dict, config.output_hidden_states, config.output_attentions = True, False, False
    return kind, config


def _pretrained(kind: Any, name: str, config: Any, dtype: Any, seed: int) -> tuple[Any, Any]:
    """The module, and which of its weights the checkpoint lacks."""
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        module, found = kind.from_pretrained(
            name,
            config=config,
            dtype=dtype,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # its own refusal would point to a log
            **_NO_REMOTE_CODE,
        )
    return module, found


def _was_rounded(module: Any, folder: Path) -> bool:
    """transformers loads all weights in one type, although a checkpoint may mix several."""
    prefix = f"{module.base_model_prefix}."
    narrow = {
        name.removeprefix(prefix): numpy_type(tensor.dtype)
        for name, tensor in module.state_dict().items()
        if tensor.is_floating_point() and tensor.itemsize < 4
    }
    with suppress(UserError):  # the weights are not in safetensors files
        for name, stored in open_checkpoint(folder).items() if narrow else ():
            own = narrow.get(name.removeprefix(prefix), stored.dtype)
            if is_float(stored.dtype) and own != stored.dtype:
                return True
    return False


def _drawn_weights(module: Any, found: Mapping[str, Any], place: str) -> list[str]:
    for name, stored, wanted in sorted(found["mismatched_keys"]):
        cause = f"'{name}' has the shape {list(stored)}, but {_CONFIG} makes it {list(wanted)}"
        raise UserError(cause, place=place)
    missing = sorted(found["missing_keys"])
    if all(name in missing for name, _ in module.named_parameters()):
        cause = f"the checkpoint has none of the weights of a {type(module).__name__}"
        raise UserError(cause, place=place)
    if not missing:
        return []
    return [f"Weights that the checkpoint lacks were drawn from the seed: {listed(missing, 3)}."]

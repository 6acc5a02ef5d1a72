"""A model's files, in a folder or on the Hub, and why the Hub did not send one."""

import json
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any

from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

from nnprec.errors import UserError
from nnprec.files import as_json, reading

CONFIG, ADAPTER_CONFIG, STEPS = "config.json", "adapter_config.json", "modules.json"
_MAIN_FILES = CONFIG, ADAPTER_CONFIG, STEPS
# Not simply all, since a report may well be kept in the model's folder.
_MODEL_FILES = """
    *config*.json *.index.json *.safetensors *.bin *.model tokenizer* vocab* merges.txt
    *_tokens.json *_tokens_map.json chat_template* modules.json normalizer.json README.md
    [0-9]_*/*
"""


@dataclass(frozen=True)
class Repository:
    name: str  # as `from_pretrained` takes it

    @staticmethod
    def opened(name: str, place: str) -> "Repository":
        """Once it is known to hold a model. The Hub is asked for its latest revision."""
        if Path(name).is_file():
            raise UserError("this is a file", place=place, hint="name the model's folder")
        if not Path(name).is_dir():
            name = name.replace("\\", "/")  # as Windows spells a path
            _fetch_main_file(name, place)
        return Repository(name)

    @property
    def is_local(self) -> bool:
        return bool(self.name) and Path(self.name).is_dir()

    def file(self, name: str) -> Path | None:
        """None if it has no such file, or if none is cached and the Hub is out of reach."""
        if self.is_local:
            return path if (path := Path(self.name, name)).is_file() else None
        if cached := try_to_load_from_cache(self.name, name):  # which knows missing files too
            return Path(cached) if isinstance(cached, str) else None
        try:
            return Path(hf_hub_download(self.name, name))
        except errors.EntryNotFoundError as error:
            if _status(error) not in (None, HTTPStatus.NOT_FOUND):
                raise
            return None

    def read(self, name: str) -> Any:
        """A JSON file's content, or None."""
        return read_json(file) if (file := self.file(name)) else None

    def files(self) -> list[Path]:
        """Those of the model that are here already, in its folder or in the Hub's cache."""
        folder = Path(self.name) if self.is_local else self._cached_folder()
        patterns = _MODEL_FILES.split()
        return sorted({file for x in patterns for file in folder.glob(x)}) if folder else []

    def _cached_folder(self) -> Path | None:
        with suppress(errors.HFValidationError):
            for name in _MAIN_FILES:
                if isinstance(file := try_to_load_from_cache(self.name, name), str):
                    return Path(file).parent
        return None


def read_json(file: Path) -> Any:
    with reading(file) as opened:
        content = opened.read()
    if content and json.detect_encoding(content) != "utf-8":
        hint = "save it as UTF-8, with no byte-order mark"
        raise UserError("transformers cannot read its encoding", place=str(file), hint=hint)
    return as_json(content, file)


def hub_refusal(error: BaseException, place: str) -> UserError | None:
    """If an answer of the Hub's is behind the error, however a library has wrapped it."""
    answer, hint = _answer(error), "try again later"
    if answer is None or (status := answer.response.status_code) < HTTPStatus.BAD_REQUEST:
        return None
    if isinstance(answer, errors.GatedRepoError):
        cause, hint = "this model is gated", "accept its terms on the Hub, and run: hf auth login"
    elif status == HTTPStatus.TOO_MANY_REQUESTS:
        cause = "the Hub has had too many requests from you (HTTP 429)"
        hint = "try again later; a token raises the limit: hf auth login"
    elif status == HTTPStatus.FORBIDDEN:
        cause = "the Hub refused access (HTTP 403)"
        hint = "your token may lack permission for this model, or a proxy may block it"
    elif isinstance(answer, errors.RepositoryNotFoundError) or status == HTTPStatus.UNAUTHORIZED:
        cause = "there is no such folder, and no such model on the Hub"
        hint = "for a private one, run: hf auth login"
    elif status == HTTPStatus.NOT_FOUND:  # one file, which the library's own message names
        return None
    else:
        cause = f"the Hub answered with HTTP {status}"
    return UserError(cause, place=place, hint=hint)


def _answer(error: BaseException | None) -> Any:
    while error is not None and not isinstance(error, errors.HfHubHTTPError):
        error = error.__cause__
    return error


def _status(error: BaseException) -> int | None:
    return answer.response.status_code if (answer := _answer(error)) else None


def _fetch_main_file(name: str, place: str) -> None:
    cause, hint = f"the repository has no {CONFIG}", "it must be a model for transformers"
    for file in _MAIN_FILES:
        try:
            hf_hub_download(name, file)
            return
        except errors.HFValidationError:
            cause, hint = "there is no such folder", "a model on the Hub is named OWNER/MODEL"
            break
        except errors.LocalEntryNotFoundError as error:
            if Repository(name).files():  # an adapter has no config.json to cache
                return
            if refusal := hub_refusal(error, place):
                raise refusal from None
            cause = "there is no such folder or cached model, and the Hub did not send one"
            hint = "check the name, the network and HF_HUB_OFFLINE"
            break
        except errors.EntryNotFoundError:
            continue
    raise UserError(cause, place=place, hint=hint)

"""Which of transformers' classes a checkpoint is loaded as."""

import re
from collections.abc import Mapping
from typing import Any

import transformers

from nnprec.errors import UserError
from nnprec.frontends.torch.huggingface.repository import CONFIG

# PEFT's names for the tasks.
_ADAPTER_TASKS = {
    "CAUSAL_LM": "ForCausalLM",
    "SEQ_2_SEQ_LM": "ForSeq2SeqLM",
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
    "FEATURE_EXTRACTION": "",
}
_GENERATING = "ForCausalLM", "ForSpeechSeq2Seq", "ForImageTextToText", "ForMaskedLM"


def model_class(config: Any, adapter: Mapping[str, Any] | None, pooled: bool, place: str) -> Any:
    """A `pooled` model is one of Sentence Transformers', which adds a head of its own."""
    if pooled:
        kind = _for_task(config, "ForTextEncoding", "")
    else:
        kind = _saved_class(config) if adapter is None else _adapted_class(config, adapter)
    if kind is None:
        name = (config.architectures or [config.model_type])[0]
        cause = f"transformers {transformers.__version__} has no model class '{name}'"
        raise UserError(cause, place=place, hint="a newer version may have it")
    return kind


def other_class(module: Any) -> list[str]:
    """A note, if it was not loaded as the class that it names."""
    named, kind = module.config.architectures, type(module).__name__
    if not named or named[0] == kind:
        return []
    return [f"{CONFIG} names a {named[0]}, which was loaded as a {kind}."]


def named_class(name: str) -> Any:
    kind = getattr(transformers, name, None)
    is_model = isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)
    return kind if is_model else None


def _saved_class(config: Any) -> Any:
    """The class that `architectures` names, or None if nothing stands for it.

    transformers' Auto classes go by `model_type`, and so never notice a name that is out of date,
    or is another model's. The end of such a name still tells the task.
    """
    if not config.architectures:
        has_head = config.model_type == "timm_wrapper" and config.num_labels
        return _for_task(config, "ForImageClassification" if has_head else "")
    name = config.architectures[0]
    if (named := named_class(name)) and named.config_class in (type(config), None):
        return named
    if re.search("LMHead(Model)?$|ForConditionalGeneration$", name):
        return _for_task(config, "ForSeq2SeqLM", *_GENERATING) or named
    task = re.search("(For[A-Z].*)$|Model$", name)
    return (task and _for_task(config, task[1] or "")) or named


def _adapted_class(config: Any, adapter: Mapping[str, Any]) -> Any:
    """An adapter may put another head on its base model."""
    if (task := _ADAPTER_TASKS.get(adapter.get("task_type") or "")) is not None:
        return _for_task(config, task) or _saved_class(config)
    trained = (adapter.get("auto_mapping") or {}).get("base_model_class", "")
    return named_class(trained) or _saved_class(config)


def _for_task(config: Any, *tasks: str) -> Any:
    """The first Auto class that has a model of this type."""
    kinds = (getattr(transformers, f"AutoModel{task}", None) for task in tasks)
    return next((kind for kind in kinds if kind and type(config) in kind._model_mapping), None)

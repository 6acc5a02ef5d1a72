"""Tiny transformers models with random weights, saved with a tokenizer of whole words."""

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

LINES = [
    "the cat sat on the mat",
    "a dog",
    "the café has a cat and a dog on the mat",
    "sat on a mat",
]
SPECIAL = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
WORDS = [*SPECIAL.values(), *sorted({word for line in LINES for word in line.split()})]
LONGEST = 16
_SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_LLAMA = {**_SIZES, "intermediate_size": 32, "max_position_embeddings": LONGEST}
_LLAMA |= {"initializer_range": 0.3}
_CONFIGS = {
    "llama": _LLAMA,
    "bert": _LLAMA,
    "t5": {**_SIZES, "d_kv": 8, "d_ff": 32, "num_decoder_layers": 1, "decoder_start_token_id": 0},
    "vit": {**_LLAMA, "image_size": 8, "patch_size": 4, "num_labels": 5},
}


def tokenizer():
    """It puts <s> and </s> round a text, and has no pad token."""
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    ends = [(x, WORDS.index(x)) for x in ("<s>", "</s>")]
    words.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=ends)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **SPECIAL)


def tokens(line):
    return torch.tensor([[WORDS.index(word) for word in f"<s> {line} </s>".split()]])


def built(name, **changes):
    kind = getattr(transformers, name)
    keys = {**_CONFIGS[kind.config_class.model_type], "vocab_size": len(WORDS), **changes}
    torch.manual_seed(0)
    return kind(kind.config_class(**keys)).eval()


def saved(module, folder):
    module.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return f"hf:{folder}"

"""Tiny models with random weights, in the architectures that people run, each with its inputs."""

import torch
import transformers as hf
from torch import nn

SIZES = {
    "vocab_size": 100,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
}
DECODER = {**SIZES, "num_key_value_heads": 2, "head_dim": 8, "use_cache": False}


def text(length=8):
    ids, mask = torch.randint(3, 100, (8, length)), torch.ones(8, length, dtype=torch.long)
    mask[1, :2] = 0  # under a causal mask, these queries may see no key
    return {"input_ids": ids, "attention_mask": mask}


def llama(attention="sdpa"):
    return hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER, attn_implementation=attention)), text()


def qwen3():
    return hf.Qwen3ForCausalLM(hf.Qwen3Config(**DECODER)), text()


def gemma2():
    config = hf.Gemma2Config(**DECODER, sliding_window=4, attn_implementation="eager")
    return hf.Gemma2ForCausalLM(config), text()


def mixtral():
    return hf.MixtralForCausalLM(hf.MixtralConfig(**DECODER, num_local_experts=4)), text()


def mamba():
    config = hf.MambaConfig(**SIZES, state_size=4, use_cache=False)
    return hf.MambaForCausalLM(config), text(4)


def gpt2(attention="eager"):
    ends = {"bos_token_id": 0, "eos_token_id": 0}
    config = hf.GPT2Config(**SIZES, **ends, use_cache=False, attn_implementation=attention)
    return hf.GPT2LMHeadModel(config), text()


def bert():
    return hf.BertForMaskedLM(hf.BertConfig(**SIZES)), text()


def t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 1, "num_heads": 4}
    model = hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=100, **sizes, use_cache=False))
    # Distances of 16 and 64 lie on the edges of its buckets.
    return model, {**text(66), "decoder_input_ids": text()["input_ids"]}


def vit():
    config = hf.ViTConfig(**SIZES, image_size=16, patch_size=4, num_labels=50)
    return hf.ViTForImageClassification(config), {"pixel_values": torch.randn(8, 3, 16, 16)}


def resnet():
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1], num_labels=50)
    return hf.ResNetForImageClassification(config), {"pixel_values": torch.randn(8, 3, 32, 32)}


def whisper():
    sizes = {"layers": 1, "attention_heads": 4, "ffn_dim": 64}
    config = hf.WhisperConfig(
        **{f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()},
        **{f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "decoder_start")},
        vocab_size=100,
        d_model=32,
        num_mel_bins=8,
        max_source_positions=16,
        use_cache=False,
    )
    inputs = {"input_features": torch.randn(8, 8, 32), "decoder_input_ids": text()["input_ids"]}
    return hf.WhisperForConditionalGeneration(config), inputs


def wav2vec2():
    config = hf.Wav2Vec2Config(
        **SIZES,
        conv_dim=(16, 16),
        conv_stride=(5, 2),
        conv_kernel=(10, 3),
        num_conv_pos_embeddings=8,
        num_conv_pos_embedding_groups=2,
    )
    return hf.Wav2Vec2ForCTC(config), {"input_values": torch.randn(8, 200)}


def recurrent(kind, **options):
    return kind(16, 32, batch_first=True, **options), {"input": torch.randn(8, 4, 16)}


ARCHITECTURES = {
    **{f.__name__: f for f in (llama, qwen3, gemma2, mixtral, mamba, gpt2, bert, t5)},
    **{f.__name__: f for f in (vit, resnet, whisper, wav2vec2)},
    "lstm": lambda: recurrent(nn.LSTM, bidirectional=True),
    "gru": lambda: recurrent(nn.GRU, num_layers=2),
}

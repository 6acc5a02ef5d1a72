# A transformer block with causal attention, on token indices.
name: transformer
input:
  shape: [12]                   # 12 tokens
layers:
  - {type: embedding, name: embed, vocabulary: 100, width: 32}
  - {type: layer_norm, name: norm1}
  - {type: attention, name: attn, heads: 4, causal: true}
  - {type: add, name: skip1, inputs: [embed, attn]}
  - {type: layer_norm, name: norm2}
  - {type: dense, name: up, units: 64, activation: gelu}
  - {type: dense, name: down, units: 32}
  - {type: add, name: skip2, inputs: [skip1, down]}

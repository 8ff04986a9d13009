defaults: [gpt]
layers: 8  # Transformer blocks.
width: 512  # Size of each token's vector. A multiple of heads.
heads: 8  # Attention heads.
context: 512  # The most tokens that it sees at once.
lr: 1e-3  # AdamW's peak learning rate. It decays to a tenth along a cosine.

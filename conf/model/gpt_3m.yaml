defaults: [gpt]
layers: 4  # Transformer blocks.
width: 256  # Size of each token's vector. A multiple of heads.
heads: 4  # Attention heads.
context: 256  # The most tokens that it sees at once.
lr: 2e-3  # AdamW's peak learning rate. It decays to a tenth along a cosine.

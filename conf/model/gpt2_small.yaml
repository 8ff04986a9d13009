defaults: [gpt]
layers: 12  # Transformer blocks.
width: 768  # Size of each token's vector. A multiple of heads.
heads: 12  # Attention heads.
context: 1024  # The most tokens that it sees at once.
lr: 6e-4  # AdamW's peak learning rate. It decays to a tenth along a cosine.

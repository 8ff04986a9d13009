# A GPT, small enough for a laptop's CPU. Larger: gpt_3m, gpt_25m, gpt2_small.
_target_: trainer_app.recipes.gpt.GPT  # The LightningModule.
layers: 2  # Transformer blocks.
width: 64  # Size of each token's vector. A multiple of heads.
heads: 4  # Attention heads.
context: 64  # The most tokens that it sees at once.
vocab_size: 256  # 256: the tokens are bytes. With data=tokens, the size of the tokenizer.
dropout: 0.0  # Above 0, set data.microbatches_per_step to get the same run on any layout.
activation_checkpointing: false  # Recompute each block in the backward pass: less memory, more time.
lr: 1e-2  # AdamW's peak learning rate. It decays to a tenth along a cosine.
weight_decay: 0.1  # For matrices, not for biases and norms.
warmup_steps: null  # Steps over which the learning rate rises. null: 10% of the run.
sample_bytes: 240  # Length of the sample that is printed at the end, if the tokens are bytes. 0: none.

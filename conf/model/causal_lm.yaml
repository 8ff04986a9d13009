# A pretrained Hugging Face language model. The result is written to model/ in the run folder.
_target_: trainer_app.recipes.finetune.CausalLM  # The LightningModule.
pretrained: distilbert/distilgpt2  # A causal language model's name on the hub, or its folder.
dropout: null  # Replaces each of the model's dropout rates. null: its own. Above 0, see data.microbatches_per_step.
activation_checkpointing: false  # Recompute each block in the backward pass: less memory, more time.
lr: 5e-5  # AdamW's peak learning rate. It decays to a tenth along a cosine.
weight_decay: 0.01  # For matrices, not for biases and norms.
warmup_steps: null  # Steps over which the learning rate rises. null: 10% of the run.

# A pretrained Hugging Face language model. The result is written to model/ in the run folder.
_target_: trainer_app.recipes.finetune.CausalLM  # The LightningModule.
pretrained: distilbert/distilgpt2  # A causal language model's name on the hub, or its folder.
dropout: null  # Replaces each of the model's dropout rates. null: its own. Above 0, see data.microbatches_per_step.
activation_checkpointing: false  # Recompute each block in the backward pass: less memory, more time.
chat_template: null  # A Jinja file with the chat template for conversations. null: the tokenizer's own.
lora:  # Train small adapters on a frozen model. They want a higher model.lr, such as 5e-4.
  rank: null  # The rank of each adapter, such as 8. null: no LoRA, all weights are trained.
  alpha: null  # An adapter's output is scaled by alpha / rank. null: twice the rank.
  targets: null  # The layers that get one, such as [q_proj,v_proj]. null: every linear layer but the output.
lr: 5e-5  # AdamW's peak learning rate. It decays to a tenth along a cosine.
weight_decay: 0.01  # For matrices, not for biases and norms.
warmup_steps: null  # Steps over which the learning rate rises. null: 10% of the run.

"""The fine-tuning recipe: a Hugging Face causal language model, trained on documents or chats."""

from trainer_app.recipes.finetune.module import Batch, CausalLM

__all__ = ["Batch", "CausalLM"]

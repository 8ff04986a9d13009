# @package _global_
# Fine-tune a Hugging Face language model on data.path, or on Python's manual. Needs pip install ".[hf]".
defaults:
  - override /model: causal_lm
  - override /data: documents
name: finetune  # The run's name.

"""The default recipe: a GPT that predicts the next byte of a text, or the next token."""

from trainer_app.recipes.gpt.module import GPT, PROMPT, Batch, printable

__all__ = ["Batch", "GPT", "PROMPT", "printable"]

"""The training loop, and what it does between two steps. Start in training_loop.py."""

"""Compares one process of ours with stock Lightning, on the same samples and seeds.

`comparison.py` runs in the agents, and starts `our_side.py` and then `stock_side.py`. Both build
the user's objects anew, and give them the same seeds (`same_seeds.py`) and the same observer.
"""

"""Trains and evaluates on the user's own batches, which stay whole and are dealt to the ranks.

Where every loader can be indexed, a rank loads only its own batches (`indexed.py`). Anything else
can only be iterated over (`iterated.py`). Each has its own steps, and `passes.py` has both passes.
"""

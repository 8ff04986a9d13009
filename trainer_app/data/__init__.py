"""Turns the user's data sets into training steps and evaluation passes, the same on any layout.

Start with `steps.StepSource`, which is all that the training loop knows of the training data.
In this package, G is the global batch size and W is the number of ranks.
"""

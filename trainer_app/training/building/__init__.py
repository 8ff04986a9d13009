"""Runs the user's code that builds the model, without holding the whole model in memory.

The code runs unchanged on every rank, so its weights and its random draws are one process's.
Meanwhile `watcher.py` sees each torch operation, `pager.py` moves the weights that are not in use
to the node's `spill_file.py`, and `origins.py` notes which tensors are copies of which parameters.
`builder.py` is the way in.
"""

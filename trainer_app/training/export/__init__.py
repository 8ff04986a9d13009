"""A rank's part in `command=export`.

`rank.py` reads a checkpoint and completes it. The files beside it write what they are given, a
piece at a time: the checkpoint's tensors stay in its files.
"""

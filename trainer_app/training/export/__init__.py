"""A rank's part in `command=export`.

`rank.py` reads a checkpoint and completes it. `files.py` and `hugging_face.py` write what they are
given, and do not know how the checkpoint was stored.
"""

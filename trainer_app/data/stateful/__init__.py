"""Resumes an iterable that has `state_dict` and `load_state_dict` from its own state.

A state is not trusted, since many leave something out. So a checkpoint holds a state from a little
before the step, and a fingerprint of all that was read after it. A resume loads the state, reads
that stretch again, and compares. If it differs, the epoch is read from its beginning.

    unit     What is read at once: a chunk of samples, or a whole batch.
    lane     One copy of the iterable: a worker's, or the rank's own. The lanes take turns.
    mark     A lane's state between two units.
    place    A mark and the fingerprints after it for each lane, and how far training has come.

`lanes.py` reads and makes marks, `places.py` keeps those that a checkpoint needs, and `reader.py`
resumes from them. `chunks.py` and `batches.py` are the two kinds of unit.
"""

"""Format 2: a checkpoint as a folder, in which each rank has written its own shard."""

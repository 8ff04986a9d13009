"""FSDP: each rank holds a shard of every weight, of its gradient and of its optimizer state.

`fully_sharded.py` is the place to start reading. docs/architecture.md explains the design.
"""

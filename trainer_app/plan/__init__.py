"""What the config and the launcher decide: the batch arithmetic and the topology.

It is all plain data, and imports no torch.
"""

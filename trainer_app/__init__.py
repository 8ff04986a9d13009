"""Train a PyTorch model as the same run on any devices, nodes and accumulation."""

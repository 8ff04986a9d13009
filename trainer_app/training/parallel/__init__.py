"""How the model is spread over the ranks: one device, or DDP."""

"""How an agent starts its ranks, watches them and ends them."""

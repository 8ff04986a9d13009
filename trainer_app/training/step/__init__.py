"""One optimizer step, from loading its microbatches to updating the weights."""

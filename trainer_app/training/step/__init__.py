"""One optimizer step, from loading its microbatches to updating the weights. Start in executor.py.

Terms that are used here:

- A *step* is one optimizer step. It takes the same samples on any number of ranks.
- A *microbatch* is what one forward and backward pass takes. Each rank runs one or more per step.
- Microbatches are *fixed* if `data.microbatches_per_step` is a number. Each then draws the same
  random numbers and starts from the same buffers, whichever rank runs it.
- A microbatch's *weight* is how much its loss counts in the step's mean: its number of samples,
  1 for one of the user's whole batches, or the `weight` that `training_step` returned.
- A microbatch is *left out* if its weight is 0, as when `training_step` returns None.
- A *padding* microbatch is run by a rank that has fewer microbatches than the others, because
  DDP needs all ranks to run equally many. It counts for nothing.

All that depends on how the model is spread over the ranks is asked of a `Parallelism`. A new kind,
such as sharding, is a subclass of it: `parallel/base.py` says what that must do.
"""

# @package _global_
# A few steps in which breakpoint() works: in training_step, and in the data set too.
trainer:
  max_steps: 5  # Enough to reach validation and the checkpoint.
  log_every_n_steps: 1  # Show every step.
  limit_val_batches: 2  # Two global batches of validation samples.
  hang_timeout: null  # A debugger's prompt is not a hang.
  enable_progress_bar: false  # Leave the terminal to the debugger.
data:
  num_workers: 0  # Load samples in the rank's own process.

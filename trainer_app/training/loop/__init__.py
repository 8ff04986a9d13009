"""The training loop, and what it does between two steps. Start in training_loop.py.

Terms that are used here, beside those of the package `step`:

- A *row* is one line of metrics.csv: the values that are logged for one step.
- A *reason* is something on one rank that makes all ranks save, stop or fail, such as a signal.
  In a *vote*, the ranks exchange their reasons.
- A run *ends* when it reaches its length or sets `trainer.should_stop`. It is then validated and
  saved a last time, and `on_train_end` runs.
- A run is *interrupted* by a signal or a time limit. It is then saved as it is, and the same
  command continues it.
- A run that has ended can be *lengthened*, by a resume with a higher limit. It must then match a
  run that had that limit from the start, in which nothing happened at the earlier end.
- The run folder has *moved* if someone has renamed or deleted it while the run was training.
"""

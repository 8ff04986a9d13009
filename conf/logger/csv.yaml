kind: csv  # Set by the group: choose it with logger=csv, wandb or tensorboard. Each writes metrics.csv too.
chosen: {csv: true}  # Set by the group, so that logger=[wandb,tensorboard] gives both.

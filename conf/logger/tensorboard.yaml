kind: tensorboard  # Event files go to tensorboard/ in the run folder.
chosen: {tensorboard: true}  # Set by the group, so that logger=[wandb,tensorboard] gives both.

kind: tensorboard  # Event files go to tensorboard/ in the run folder.

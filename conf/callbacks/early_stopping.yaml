early_stopping:  # Finish the run when a metric stops improving.
  _target_: pytorch_lightning.callbacks.EarlyStopping  # Lightning's own.
  monitor: val/loss  # The metric to watch.
  mode: min  # Whether better is min or max.
  patience: 3  # Validations without improvement before the run ends.

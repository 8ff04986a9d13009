comet:  # Add an argument with +logger.comet.NAME=VALUE.
  _target_: pytorch_lightning.loggers.CometLogger  # Needs pip install comet-ml.
  name: ${name}  # The Comet experiment's name.

_target_: ???  # Dotted path of your LightningModule. Add its arguments with +model.NAME=VALUE.

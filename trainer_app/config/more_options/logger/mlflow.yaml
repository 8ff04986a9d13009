mlflow:  # Add an argument with +logger.mlflow.NAME=VALUE.
  _target_: pytorch_lightning.loggers.MLFlowLogger  # Needs pip install mlflow.
  experiment_name: ${name}  # The MLflow experiment.

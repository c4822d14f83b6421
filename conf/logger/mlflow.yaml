mlflow:
  _target_: pytorch_lightning.loggers.MLFlowLogger
  tracking_uri: null # MLFLOW_TRACKING_URI, or else sqlite:///RUN/logs/mlflow.db
  experiment_name: micl
  run_name: null # the name of the run directory

tensorboard: # writes RUN/logs/tensorboard
  _target_: pytorch_lightning.loggers.TensorBoardLogger
  save_dir: null # RUN/logs
  name: tensorboard
  version: ""
  default_hp_metric: false

wandb:
  _target_: pytorch_lightning.loggers.WandbLogger
  save_dir: null # RUN/logs
  project: micl
  name: null # the name of the run directory
  offline: true # false uploads during training

csv: # writes RUN/logs/csv/metrics.csv
  _target_: pytorch_lightning.loggers.CSVLogger
  save_dir: null # RUN/logs
  name: csv
  version: ""

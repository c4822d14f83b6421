defaults:
  - train
  - _self_

out: runs/demo

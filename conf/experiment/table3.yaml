# @package _global_
# MICL Table 3: train on VOC12 trainval, and detect on test, whose boxes are not public.
defaults:
  - override /data: voc12

data:
  train_split: trainval
  eval_split: test

# @package _global_
# Every stage of the paper's system in seconds, to check a machine or a data set. It learns nothing useful.
defaults:
  - override /recipe: paper

backbone: {pretrained: false, width: 2}

curriculum:
  max_rounds: 2

initializer:
  proposals: 30
  classifier:
    layout: {size: 48, kernel: 2, width: 16}
    schedule: &short {batch: 2, epochs: 0, min_steps: 3}
  msc:
    layout: &regions {size: 48, max_size: 80, kernel: 2, width: 16}
    schedule: *short
  gap:
    layout: &dense {size: 49, width: 16}
    schedule: *short

segmenter:
  deeplab:
    layout: *dense
    schedule: *short
  mask_size: 13

detector:
  proposals: 30
  rcnn:
    layout: *regions
    schedule: *short

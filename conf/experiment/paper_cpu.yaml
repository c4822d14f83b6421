# @package _global_
# The paper's networks and losses at a size for two CPU cores and a few hundred images.
# All convolutions are frozen and cached, and the five networks share those features of a 320 x 320 input.
defaults:
  - override /curriculum/policy: loose_agreement
  - override /recipe: paper

backbone:
  cached: true

curriculum:
  max_rounds: 3
  last_takes_all: false
  pairing: {blend: 0.2} # At this size MSC's boxes are mostly too large, so the masks' boxes count for more.

initializer:
  proposals: 300
  classifier:
    layout: &regions
      {size: 320, max_size: null, aspect_ratio_step: 1, pools: vgg, frozen: 13, kernel: 2, width: 256, dropout: 0.2}
    schedule: {optimizer: adamw, lr: 3e-4, weight_decay: 0.05, batch: 16, epochs: 10, min_steps: 1, drops: null}
    head_lr_multiplier: 3
  msc:
    layout: *regions
    schedule: {optimizer: adamw, lr: 3e-4, weight_decay: 0.05, batch: 4, epochs: 5, min_steps: 1, drops: null}
    head_lr_multiplier: 3
    batch_by_size: false
    scales: [1]
  class_softmax: false
  copy_classifier_head: true
  gap:
    layout: {size: 320, pools: vgg, frozen: 13, kernel: 1, width: 128, dropout: 0}
    schedule: {optimizer: adamw, lr: 4e-3, weight_decay: 0.05, batch: 8, epochs: 12, min_steps: 1, drops: null}
    head_lr_multiplier: 5
  pretrained_gap_fc: false
  grad_network: gap
  grad_depth: 13

segmenter:
  deeplab:
    layout: {size: 320, pools: vgg, frozen: 13, kernel: 3, dilation: 1, width: 64, dropout: 0}
    schedule: {optimizer: adamw, lr: 3e-3, weight_decay: 0.05, batch: 4, epochs: 4, min_steps: 1, drops: null}
    head_lr_multiplier: 3
    later_round_fraction: 1
  loss: # For 20 x 20 cells instead of 41 x 41.
    foreground_decay: 0.992
    background_decay: 0.99
    crf: {bilateral_xy: 3.25, gaussian_xy: 0.12}
  mask_size: 32
  mask_crf: {bilateral_xy: 5.2, gaussian_xy: 0.2}

detector:
  proposals: 300
  rcnn:
    layout:
      {size: 320, max_size: null, aspect_ratio_step: 1, pools: vgg, frozen: 13, kernel: 3, width: 256, dropout: 0.2}
    schedule: {optimizer: adamw, lr: 6e-4, weight_decay: 0.05, batch: 4, epochs: 8, min_steps: 400, drops: null}
    head_lr_multiplier: 5
    batch_by_size: false
    later_round_fraction: 1
  sampler: {background_iou: 0}
  saliency_rois: 32

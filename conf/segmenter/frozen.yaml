_target_: micl.training.frozen.segmenter.FrozenSegmenter
backbone: ${backbone}
width: 64
schedule: {optimizer: adamw, lr: 3e-3, weight_decay: 0.05, batch: 8, epochs: 1, min_steps: 100}
loss:
  foreground_decay: 0.95
  background_decay: 0.99
  seed_weight: 1
  expand_weight: 0.1
  constrain_weight: 0.1
  crf: {steps: 5, bilateral_weight: 4, bilateral_xy: 3, bilateral_rgb: 13, gaussian_weight: 1, gaussian_xy: 0.25}
walk: {steps: 2, temperature: 0.1}
saliency_weight: 0.5
mask_refiner:
  threshold: 0.42
  sharpness: 2
  crf: {steps: 5, bilateral_weight: 4, bilateral_xy: 12, bilateral_rgb: 8, gaussian_weight: 1, gaussian_xy: 1}
crf_scale: 4
splitter:
  training:
    layout: {width: 96, blocks: 1}
    schedule: {optimizer: adamw, lr: 3e-3, weight_decay: 0.1, batch: 16, epochs: 2, min_steps: 250}
    distance_weight: 0
    giou_weight: 4
    area_power: 0.5
  passes: 3
  later_passes: 1
  collages: ${shared.collages}
  grouping: {overlap: 0.36, min_support: 0.05, limit: 8}
  vote_weight: 0.3
  size_power: 0.3

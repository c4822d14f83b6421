_target_: micl.training.frozen.detector.DenseDetector
backbone: ${backbone}
training:
  layout: {width: 320, blocks: 2}
  schedule: {optimizer: adamw, lr: 2e-3, weight_decay: 0.1, batch: 24, epochs: 7, min_steps: 300}
  distance_weight: 1
  giou_weight: 1
  area_power: 0.5
outside_weight: 0.5
collages: ${shared.default_collages}
fusion: {candidates: 128, steps: 3, overlap: 0.45, precision_power: 3, support_power: 0.3, size_power: 0.05, doubt_power: 0.3}
suppression: {overlap: 0.45, limit: 100}
seeds: {object_threshold: 0.5, background_threshold: 0.9, min_background_fraction: 0.1}

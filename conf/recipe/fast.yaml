# @package _global_
# Small heads on frozen DINOv2-S. docs/method.md explains each component.
defaults:
  - override /backbone: dinov2_small
  - override /initializer: frozen
  - override /segmenter: frozen
  - override /detector: dense
  - override /loss: confidence_rated

curriculum:
  max_rounds: 2
  pairing: {detector_floor: 0.4, segmenter_floor: 0.2, blend: 0.15, lead: segmenter}

# @package _global_
# The fast recipe on DINOv2-B, at a higher resolution and with larger heads.
defaults:
  - fast
  - _self_
  - override /backbone: dinov2_base
  - override /initializer: frozen_small
  - override /segmenter: frozen_fine
  - override /detector: dense_large

shared:
  default_collages: {share: 0.2}

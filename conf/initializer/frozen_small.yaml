# The class activation maps of DINOv2-B concentrate on faces, so the first seeds come from DINOv2-S.
defaults:
  - frozen
  - /backbone: dinov2_small

defaults:
  - dinov2_small

name: vit_base_patch14_reg4_dinov2.lvd142m
size: 518

_target_: micl.backbones.dinov2.DinoV2
name: vit_small_patch14_reg4_dinov2.lvd142m
size: 378
layers: [8, 12]

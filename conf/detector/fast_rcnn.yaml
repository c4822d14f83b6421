# Girshick, 2015
_target_: micl.training.vgg.detector.FastRCNNDetector
backbone: ${backbone}
proposer: ${proposer}
proposals: 2000
rcnn:
  layout:
    size: 600
    max_size: 1000
    aspect_ratio_step: 1.333
    pools: vgg
    frozen: 4 # conv1 and conv2
    kernel: 7
    dilation: 1
    width: 4096
    dropout: 0.5
  schedule: # Twice Girshick's batch size and learning rate. Four rounds add up to his 80,000 images.
    {optimizer: sgd, lr: 2e-3, weight_decay: 5e-4, batch: 4, epochs: 0, min_steps: 8000, drops: [0.75], warmup: true}
  head_lr_multiplier: 1
  flips: true
  batch_by_size: true
  later_round_fraction: 0.5
sampler: {rois: 64, foreground_fraction: 0.25, foreground_iou: 0.5, background_iou: 0.1}
suppression: {overlap: 0.3, min_score: 1e-4, limit: 100}
saliency_rois: 300
seeds:
  _target_: micl.saliency.seeds.SeedRule
  object_threshold: 0.2 # MICL 4.1
  background_threshold: 0.9
  min_background_fraction: 0.1 # MICL, footnote 2

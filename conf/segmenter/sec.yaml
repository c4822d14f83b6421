_target_: micl.training.vgg.segmenter.SECSegmenter
backbone: ${backbone}
deeplab: # LargeFOV, 321 x 321 to 41 x 41
  layout: {size: 321, max_size: null, pools: deeplab, frozen: 0, kernel: 3, dilation: 12, width: 1024, dropout: 0.5}
  schedule: # The first half of Kolesnikov and Lampert (2016), whose second half has at most 1% of the learning rate.
    {optimizer: sgd, lr: 1e-3, weight_decay: 5e-4, batch: 15, epochs: 0, min_steps: 4000, drops: [0.5]}
  head_lr_multiplier: 10
  flips: true
  later_round_fraction: 0.3
loss: # Kolesnikov and Lampert, 2016
  _target_: micl.losses.sec.SECLoss
  foreground_decay: 0.996
  background_decay: 0.999
  seed_weight: 1
  expand_weight: 1
  constrain_weight: 1
  crf: # The spatial sigmas are 80 and 3 pixels, at 12 pixels per cell.
    _target_: micl.ops.crf.DenseCRF
    steps: 10
    bilateral_weight: 10
    bilateral_xy: 6.67
    bilateral_rgb: 13
    gaussian_weight: 3
    gaussian_xy: 0.25
mask_size: 81
mask_crf: # The same CRF, at 6 pixels per cell.
  _target_: micl.ops.crf.DenseCRF
  steps: 10
  bilateral_weight: 10
  bilateral_xy: 13.33
  bilateral_rgb: 13
  gaussian_weight: 3
  gaussian_xy: 0.5

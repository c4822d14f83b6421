_target_: micl.training.vgg.initializer.MSCInitializer
backbone: ${backbone}
proposer: ${proposer}
proposals: 2000
loss: ${loss}
classifier:
  layout: # Four frozen convolutions are conv1 and conv2.
    {size: 224, max_size: null, pools: vgg, frozen: 4, kernel: 7, dilation: 1, width: 4096, dropout: 0.5}
  schedule: # Short and at a low learning rate, so that MSC starts close to ImageNet's features.
    {optimizer: sgd, lr: 1e-4, weight_decay: 5e-4, batch: 15, epochs: 0, min_steps: 1500, drops: []}
  head_lr_multiplier: 10
  flips: true
msc: # Stride 8, the class softmax and the new head follow the WSDDN branch of PCL (Tang et al., 2018).
  layout:
    size: 600
    max_size: 1000
    aspect_ratio_step: 1.333
    pools: dilated
    frozen: 4
    kernel: 7
    dilation: 1
    width: 4096
    dropout: 0.5
  schedule:
    {optimizer: sgd, lr: 4e-3, weight_decay: 5e-4, batch: 4, epochs: 7, min_steps: 1, drops: [0.8], warmup: true}
  head_lr_multiplier: 3
  flips: true
  batch_by_size: true
  scales: [0.75, 1, 1.25]
class_softmax: true
copy_classifier_head: false
gap:
  layout: {size: 321, max_size: null, pools: deeplab, frozen: 4, kernel: 3, dilation: 1, width: 1024, dropout: 0.5}
  schedule:
    {optimizer: sgd, lr: 5e-4, weight_decay: 5e-4, batch: 15, epochs: 0, min_steps: 3000, drops: [0.8], warmup: true}
  head_lr_multiplier: 10
  flips: true
pretrained_gap_fc: true
grad_network: classifier # SEC also takes the background from a plain VGG16.
grad_depth: 8 # conv4_1, as in SEC
seeds:
  _target_: micl.saliency.seeds.SeedRule
  object_threshold: 0.2 # MICL 4.1
  background_threshold: 0.9
  min_background_fraction: 0.1 # MICL, footnote 2

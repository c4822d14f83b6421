# @package _global_
# The published system. docs/paper.md lists the settings that the paper leaves open.
defaults:
  - override /backbone: vgg16
  - override /initializer: msc
  - override /segmenter: sec
  - override /detector: fast_rcnn
  - override /proposer: fast

curriculum:
  max_rounds: 4

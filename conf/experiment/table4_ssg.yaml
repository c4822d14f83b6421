# @package _global_
# MICL Tables 4 and 5: one detector, trained on the segmenter's boxes of all pairs.
defaults:
  - override /curriculum/policy: segmenter_only

# @package _global_
# MICL Tables 4 and 5: one detector, trained on the MSC boxes of all pairs.
defaults:
  - override /curriculum/policy: detector_only

# @package _global_
# MICL Table 4 and Figure 5: the same rounds on random subsets, with no curriculum.
defaults:
  - override /curriculum/policy: random

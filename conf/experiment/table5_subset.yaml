# @package _global_
# MICL Table 5: one detector, trained on the first round's easy pairs.
curriculum:
  max_rounds: 1
  last_takes_all: false

defaults:
  - frozen

saliency_weight: 0.4
crf_scale: 3

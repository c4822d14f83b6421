defaults:
  - _self_
  - data: voc07
  - shared
  # The roles precede the nodes that they interpolate, so a role's own backbone replaces ${backbone} whole.
  - initializer: frozen
  - segmenter: frozen
  - detector: dense
  - backbone: dinov2_small
  - proposer: null
  - loss: bce
  - curriculum/policy: agreement
  - pipeline: curriculum
  - logger: null
  - callbacks: null
  - recipe: fast
  - experiment: null

out: null # the run directory; the same command resumes the run in it
seed: 0
from_: null # a run whose stages are copied for as long as the data, the seed and the configs match
until: null # the stage to stop after: start, round1/segmenter, round1/detector, ...
false_tags: 0 # for benchmarks: the fraction of positive tags that are added at random
optimized_metric: map # the key of metrics.json that a sweeper plugin optimizes
curriculum:
  min_confidence: ${oc.select:loss.min_confidence,0}
trainer: {}
store: {}

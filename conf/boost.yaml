# Section numbers refer to the CR-MILBoost paper.
defaults:
  - _self_
  - data: voc07
  - method: cr_milboost
  - proposer: fast
  - logger: null
  - callbacks: null

class_name: null # the class to detect
out: null # the run directory; the same command resumes the run in it
seed: 0
seed_boxes: null # a COCO file; without it, training reads no box
pool: 8000 # the number of random features per window
optimized_metric: map # the key of metrics.json that a sweeper plugin optimizes
scan:
  window: [68, 68] # section 5.4, which has [64, 128] for upright people
  scales_per_octave: 10 # section 5.4
  max_pixels: 250000
  nms: 0.3
bags: # section 5.5.1
  max_images: 200
  windows: 100
  shortlist: 150
  aspect_tolerance: 0.25
  seeded: 10
  seeded_windows: 5
  jitter: 0.1
negatives:
  max_images: 200
  scales_per_octave: 3
  sample_size: 1500
descent:
  stumps: 500 # section 5.2
  candidates: 1000 # section 5.2
  sample: 2000
  redraw_every: 50
store: {}

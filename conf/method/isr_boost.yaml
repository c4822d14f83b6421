defaults:
  - /loss: isr

_target_: micl.pipelines.boosting.BoostingMethod
negative_ratio: 100

defaults:
  - /loss: noisy_or

_target_: micl.pipelines.boosting.BoostingMethod
negative_ratio: 100

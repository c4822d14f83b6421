defaults:
  - /loss: generalized_mean

_target_: micl.pipelines.boosting.BoostingMethod
negative_ratio: 100

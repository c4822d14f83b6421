defaults:
  - /loss: confidence_rated

_target_: micl.pipelines.boosting.BoostingMethod
negative_ratio: 1
committee_ratio: 0.001
committee: # CR-MILBoost, section 5.2
  members: 10
  stumps: 100
  one_run: false
rebuild_bags: false

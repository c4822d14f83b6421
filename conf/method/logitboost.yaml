defaults:
  - /loss: noisy_or # on a bag of one window, it is the logistic loss

_target_: micl.pipelines.boosting.BoostingMethod
negative_ratio: 10
supervised_boxes: 110 # CR-MILBoost, section 5.6

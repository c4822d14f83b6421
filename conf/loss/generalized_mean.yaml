_target_: micl.losses.bags.GeneralizedMean
order: 5  # CR-MILBoost, section 5.6

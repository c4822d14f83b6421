_target_: micl.losses.bags.ConfidenceRated
min_confidence: 0.5  # CR-MILBoost, section 4.3.2
doubtful_as_negative: false

_target_: micl.losses.bags.IntegratedSegmentation

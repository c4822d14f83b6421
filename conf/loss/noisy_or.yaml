_target_: micl.losses.bags.NoisyOr

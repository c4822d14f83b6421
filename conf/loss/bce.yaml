_target_: micl.losses.bags.CrossEntropy

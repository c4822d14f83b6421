_target_: micl.proposals.backends.PackageSearch
scale: 500
sigma: 0.9
min_size: 10

_target_: micl.pipelines.policies.RandomSubset
threshold: 0.5 # sets the size of the subset

_target_: micl.pipelines.policies.Agreement
threshold: 0.3 # For small data sets, where the paper's 0.5 selects only a few large objects per class.

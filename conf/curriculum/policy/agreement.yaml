_target_: micl.pipelines.policies.Agreement
threshold: 0.5 # T in MICL Eq. 8

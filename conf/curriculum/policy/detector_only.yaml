_target_: micl.pipelines.policies.DetectorOnly

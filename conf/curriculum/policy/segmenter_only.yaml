_target_: micl.pipelines.policies.SegmenterOnly

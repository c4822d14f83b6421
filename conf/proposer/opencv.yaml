_target_: micl.proposals.backends.OpenCVSearch
mode: fast

_target_: micl.proposals.search.SelectiveSearch
mode: fast

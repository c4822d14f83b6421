_target_: micl.proposals.imported.ProposalFile
path: null

defaults:
  - proposer: fast
  - _self_

images: null # an image, or a directory with images at any depth
out: proposals.npz
store: {}

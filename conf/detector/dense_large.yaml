defaults:
  - dense

training:
  layout: {width: 512}
  schedule: {batch: 48, epochs: 14}
fusion: {candidates: 196}
suppression: {overlap: 0.75, decay: 2}

smoke:
  space: {blocks: 1, layers: 4, channels: 8, tail: subpixel, centre_input: true, zero_start: true}

quick:
  space: {blocks: 2, tail: subpixel, centre_input: true, zero_start: true}

# docs/spaces.md lists where this departs from the paper's text.
paper:
  data: {batch: 16, patch: 96, retrain_patch: 144, patch_of: large}
  search: {steps: 200000, validations: 200, lr: 1e-4, final_lr: 1e-6}
  retrain: {steps: 1000000, validations: 1000, lr: 1e-4, final_lr: 1e-6}

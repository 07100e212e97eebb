smoke:
  space: {blocks: 1, units: 2, layers: 3, channels: 8, growth: 4, centre_input: true, zero_start: true}

# α is slower than elsewhere: at the usual rate the threshold rule can cut every RSDB away.
quick:
  space: {blocks: 1, channels: 16, growth: 8, centre_input: true, zero_start: true}
  search: {steps: 1000, alpha_lr: 0.01}

# The paper gives no width, depth or batch, and no search: docs/spaces.md has the choices.
paper:
  data: {batch: 16, patch: 64}
  search: {steps: 50000, validations: 50, lr: 1e-3, final_lr: 1e-3}
  retrain: {steps: 50000, validations: 50, lr: 1e-3, final_lr: 1e-3}

smoke:
  space: {blocks: 1, layers: 3, channels: 8, growth: 8}

# These connections are 1×1, and only a third of the parameters.
quick:
  space: {blocks: 1, layers: 6, channels: 16, growth: 24}
  derive: {budget: 80%}

# There is no paper: this is ASDCN's schedule on the default network.
paper:
  data: {batch: 16, patch: 48}
  search: {validations: 200, lr: 5e-4, final_lr: 1e-6}
  retrain: {validations: 1000, lr: 5e-4, final_lr: 1e-6}

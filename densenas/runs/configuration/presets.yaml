# What each preset means for any space. A space's own presets go on top.
smoke:
  data: {batch: 4, patch: 16}
  search: {steps: 150, validations: 2, optimizer: muon, lr: 5e-3, alpha_lr: 0.1, patience: 1}
  retrain: {steps: 150, validations: 2, optimizer: muon, lr: 5e-3}

quick:
  search: {optimizer: muon, lr: 5e-3, alpha_lr: 0.04}
  retrain: {optimizer: muon, lr: 5e-3}

paper:
  search: {steps: 200000, order: 2, warmup: 0.1, alpha_lr: 0.002, patience: 0.1, lr_ramp: 0}
  derive: {threshold: 0.1, repair: false}
  retrain: {steps: 1000000, from_scratch: true, lr_ramp: 0}

# Goes on top of smoke and quick when the network is already trained, whose weights the rates
# above would wreck. The deeper it was cut, the higher is the rate that the trials choose.
trained:
  search: {optimizer: adam, lr: 2e-4, alpha_lr: 0.002}
  retrain: {optimizer: muon, lr: auto}

# The same for a trained model that goes to another scale, and so has a new tail to learn.
rescaled:
  retrain: {optimizer: muon, lr: 2e-3}

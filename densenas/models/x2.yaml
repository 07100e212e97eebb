# densenas run --config x2.yaml --data train
space: {name: asdcb, blocks: 4, layers: 4, channels: 32}
data: {batch: 8, patch: 32, generated: 0.1, zooms: [0.85, 0.7], recolour: 0.25}
search: {steps: 3000, lr: 3e-3, alpha_lr: 0.01, patience: 1, precision: bfloat16}
derive: {budget: 189K}  # so that ×4's larger tail stays under 200K
retrain:
  steps: 70000
  lr: 2e-3
  weight_decay: 0.1
  lr_ramp: 0.02
  validations: 20
  precision: bfloat16

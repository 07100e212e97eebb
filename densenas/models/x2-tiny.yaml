# densenas run --config x2-tiny.yaml --data train
space: {name: asdcb, blocks: 3, layers: 4, channels: 16}
data: {batch: 8, patch: 32, generated: 0.1, zooms: [0.85, 0.7], recolour: 0.25}
search: {steps: 3000, lr: 3e-3, weight_decay: 0.1, alpha_lr: 0.01, patience: 1, precision: bfloat16}
derive: {budget: 40K}
retrain: {steps: 40000, lr: 3e-3, weight_decay: 0.1, lr_ramp: 0.02, precision: bfloat16}

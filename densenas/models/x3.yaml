# densenas retrain --config x3.yaml --data train
model: x2
scale: 3
data: {batch: 8, patch: 32, generated: 0.1, zooms: [0.9, 0.8, 0.7], recolour: 0.25}
retrain: {steps: 26000, optimizer: muon, lr: 2e-3, weight_decay: 0.1, lr_ramp: 0.02, precision: bfloat16}

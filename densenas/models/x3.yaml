# densenas retrain --config x3.yaml --data photos
model: x2
scale: 3
data: {batch: 8, patch: 32, generated: 0.15, zooms: [0.85, 0.7, 0.6, 0.5, 0.4], recolour: 0.25, candidates: 3}
loss: {fourier: 3, chroma: 0.3}
retrain: {steps: 20000, optimizer: muon, lr: 2e-3, weight_decay: 0.06, lr_ramp: 0.02, validations: 5, precision: bfloat16}

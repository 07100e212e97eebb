# densenas retrain --config x4.yaml --data photos --model RUN, where RUN is that of x2-start.yaml
scale: 4
data: {batch: 8, patch: 32, generated: 0.2, zooms: [0.85, 0.7, 0.5], recolour: 0.25, candidates: 3}
loss: {fourier: 3, chroma: 0.4}
retrain: {steps: 18000, optimizer: muon, lr: 2e-3, weight_decay: 0.08, lr_ramp: 0.02, validations: 5, precision: bfloat16}

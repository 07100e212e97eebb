# densenas retrain --config x2.yaml --data photos --model RUN, where RUN is that of x2-start.yaml
data: {batch: 12, patch: 48, generated: 0.15, zooms: [0.85, 0.7, 0.6, 0.5, 0.4], recolour: 0.25, candidates: 3}
loss: {fourier: 3, chroma: 0.3}
retrain: {steps: 50000, optimizer: muon, lr: 2e-3, weight_decay: 0.06, lr_ramp: 0.01, validations: 10, precision: bfloat16}

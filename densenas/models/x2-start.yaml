# densenas run --config x2-start.yaml --data photos
space: {name: gated, blocks: 7, layers: 2, channels: 32, growth: 32, gain: 8}
data: {batch: 8, patch: 40, generated: 0.2, zooms: [0.75, 0.5], recolour: 0.25, candidates: 3}
loss: {fourier: 3, chroma: 0.4}
search: {steps: 800, lr: 8e-3, weight_decay: 0.1, patience: 1, validations: 2, precision: bfloat16}
derive: {budget: 182K, moves: [connection]}
retrain: {steps: 45000, lr: 2.5e-3, weight_decay: 0.08, lr_ramp: 0.01, validations: 20, precision: bfloat16}

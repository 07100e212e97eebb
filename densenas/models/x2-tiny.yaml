# densenas run --config x2-tiny.yaml --data photos
space: {name: gated, blocks: 2, layers: 5, channels: 16, growth: 16, gain: 8}
data: {batch: 8, patch: 40, generated: 0.15, zooms: [0.85, 0.7, 0.6, 0.5, 0.4], recolour: 0.25, candidates: 3}
loss: {fourier: 3, chroma: 0.3}
search: {steps: 600, lr: 8e-3, weight_decay: 0.1, patience: 1, validations: 2, precision: bfloat16}
# Room for one source a junction: in a network so narrow, concatenations take a third of the time.
derive: {budget: 34.1K, moves: [connection]}
retrain: {steps: 30000, lr: 4e-3, weight_decay: 0.05, lr_ramp: 0.01, validations: 10, precision: bfloat16}

# densenas retrain --config x3-photo.yaml --data photos
model: x3
scale: 3
data:
  batch: 8
  patch: 32
  generated: 0.1
  kernels: [bicubic, bicubic, bicubic, bicubic, bicubic, lanczos, lanczos, lanczos, box, bilinear]
  blur: [0.2, 0.6]
  blur_share: 0.1
  noise: [0.5, 4]
  noise_share: 0.15
  jpeg: [35, 100]
  chroma: [420, 420, 420, 422, 444]
retrain: {steps: 4500, optimizer: muon, lr: 2e-3, weight_decay: 0.1, lr_ramp: 0.02, validations: 4, precision: bfloat16}

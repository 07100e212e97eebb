# densenas retrain --config x2-photo.yaml --data photos --model RUN, where RUN is that of x2-start.yaml
scale: 2
data:
  batch: 8
  patch: 32
  generated: 0.1
  candidates: 2
  kernels: [bicubic, bicubic, bicubic, bicubic, bicubic, lanczos, lanczos, lanczos, box, bilinear]
  blur: [0.2, 0.6]
  blur_share: 0.1
  noise: [0.5, 4]
  noise_share: 0.15
  jpeg: [35, 100]
  chroma: [420, 420, 420, 422, 444]
loss: {fourier: 3, chroma: 0.6}
retrain: {steps: 4500, optimizer: muon, lr: 2e-3, weight_decay: 0.08, lr_ramp: 0.02, validations: 2, precision: bfloat16}

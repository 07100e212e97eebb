x2:
  scale: 2
  params: 188332
  multi_adds: 43226726400
  psnr: {Set5: 37.69, Set14: 33.26, GB82: 38.46}
  data: &data >-
    T91 (Yang et al.; research use), 100 reduced images of DIV2K (Agustsson and Timofte; academic
    research only), and generated images.
  compute: 61 minutes of one CPU core
x3:
  scale: 3
  params: 192667
  multi_adds: 19623536640
  psnr: {Set5: 33.98, Set14: 30.04, GB82: 34.45}
  data: *data
  compute: 21 minutes of one CPU core, after those of x2
x4:
  scale: 4
  params: 198736
  multi_adds: 11403878400
  psnr: {Set5: 31.70, Set14: 28.31, GB82: 32.34}
  data: *data
  compute: 36 minutes of one CPU core, after those of x2
x2-tiny:
  scale: 2
  params: 39820
  multi_adds: 9109094400
  psnr: {Set5: 37.45, Set14: 33.04, GB82: 38.12}
  data: *data
  compute: 19 minutes of one CPU core
x2-photo:
  scale: 2
  params: 188332
  multi_adds: 43226726400
  psnr: {Set5: 35.22, Set14: 31.74, GB82: 36.28}
  data: &photos >-
    CID22 (Cloudinary, Sneyers et al.; CC BY-SA 4.0), CLIC 2025 (Unsplash licence), Kodak (Eastman
    Kodak; unrestricted) and generated images. They start from the clean models, whose images are
    for research only.
  compute: 6 minutes of one CPU core, after those of x2
x3-photo:
  scale: 3
  params: 192667
  multi_adds: 19623536640
  psnr: {Set5: 32.22, Set14: 28.99, GB82: 32.93}
  data: *photos
  compute: 4 minutes of one CPU core, after those of x3
x4-photo:
  scale: 4
  params: 198736
  multi_adds: 11403878400
  psnr: {Set5: 30.22, Set14: 27.37, GB82: 31.15}
  data: *photos
  compute: 6 minutes of one CPU core, after those of x4

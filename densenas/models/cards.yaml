x2:
  scale: 2
  params: 181580
  multi_adds: 41309798400
  psnr: {Set5: 37.73, Set14: 33.47, GB82: 38.63}
  data: &data >-
    CID22 (Cloudinary, Sneyers et al.; CC BY-SA 4.0), CLIC 2025 (Unsplash licence), Kodak (Eastman
    Kodak; unrestricted) and generated images. All allow commercial use.
  compute: 290 minutes of one CPU core
x3:
  scale: 3
  params: 185915
  multi_adds: 18772899840
  psnr: {Set5: 34.00, Set14: 30.15, GB82: 34.65}
  data: *data
  compute: 22 minutes of one CPU core, after those of x2
x4:
  scale: 4
  params: 191984
  multi_adds: 10924646400
  psnr: {Set5: 31.78, Set14: 28.41, GB82: 32.42}
  data: *data
  compute: 29 minutes of one CPU core, after the first 82 of x2
x2-tiny:
  scale: 2
  params: 34028
  multi_adds: 7649280000
  psnr: {Set5: 37.45, Set14: 33.10, GB82: 38.16}
  data: *data
  compute: 20 minutes of one CPU core
x2-photo:
  scale: 2
  params: 181580
  multi_adds: 41309798400
  psnr: {Set5: 35.66, Set14: 32.07, GB82: 36.63}
  data: *data
  compute: 8 minutes of one CPU core, after the first 82 of x2
x3-photo:
  scale: 3
  params: 185915
  multi_adds: 18772899840
  psnr: {Set5: 32.43, Set14: 29.20, GB82: 33.17}
  data: *data
  compute: 3 minutes of one CPU core, after those of x3
x4-photo:
  scale: 4
  params: 191984
  multi_adds: 10924646400
  psnr: {Set5: 30.48, Set14: 27.60, GB82: 31.36}
  data: *data
  compute: 5 minutes of one CPU core, after those of x4

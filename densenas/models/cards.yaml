x2:
  scale: 2
  params: 181580
  multi_adds: 41309798400
  psnr: {Set5: 37.76, Set14: 33.46, GB82: 38.67}
  data: &data >-
    CID22 (Cloudinary, Sneyers et al.; CC BY-SA 4.0), CLIC 2025 (Unsplash licence), Kodak (Eastman
    Kodak; unrestricted) and generated images. All allow commercial use.
  compute: 292 minutes of one CPU core
x3:
  scale: 3
  params: 185915
  multi_adds: 18772899840
  psnr: {Set5: 33.99, Set14: 30.16, GB82: 34.63}
  data: *data
  compute: 24 minutes of one CPU core, after those of x2
x4:
  scale: 4
  params: 191984
  multi_adds: 10924646400
  psnr: {Set5: 31.76, Set14: 28.41, GB82: 32.41}
  data: *data
  compute: 31 minutes of one CPU core, after the first 82 of x2
x2-tiny:
  scale: 2
  params: 34028
  multi_adds: 7649280000
  psnr: {Set5: 37.44, Set14: 33.10, GB82: 38.17}
  data: *data
  compute: 21 minutes of one CPU core
x2-photo:
  scale: 2
  params: 181580
  multi_adds: 41309798400
  psnr: {Set5: 35.67, Set14: 32.07, GB82: 36.63}
  data: *data
  compute: 10 minutes of one CPU core, after the first 82 of x2
x3-photo:
  scale: 3
  params: 185915
  multi_adds: 18772899840
  psnr: {Set5: 32.40, Set14: 29.20, GB82: 33.16}
  data: *data
  compute: 5 minutes of one CPU core, after those of x3
x4-photo:
  scale: 4
  params: 191984
  multi_adds: 10924646400
  psnr: {Set5: 30.48, Set14: 27.60, GB82: 31.38}
  data: *data
  compute: 7 minutes of one CPU core, after those of x4

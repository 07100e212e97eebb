"""PSNR and SSIM of a model on a folder, and crops to look at."""

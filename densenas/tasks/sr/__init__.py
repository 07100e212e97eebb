"""Super-resolution: images, datasets, scoring and upscaling."""

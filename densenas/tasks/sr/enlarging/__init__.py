"""Running an upscaler on pictures of any size."""

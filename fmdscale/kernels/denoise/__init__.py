"""What surrounds every denoising method: holes, tiling, brightness and checks."""

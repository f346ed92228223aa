"""What surrounds every denoising method: holes, tiling, faint spots, brightness and checks."""

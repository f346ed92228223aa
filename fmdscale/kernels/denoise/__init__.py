"""The steps that every denoising method shares: missing pixels, tiling, restoring spots and brightness, and checks."""

"""One file for each classical denoiser, and the parts that they share."""

"""Denoising methods that read learned values from a file: networks, dictionaries and mixtures."""

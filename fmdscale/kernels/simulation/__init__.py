"""Simulated microscopy: synthetic samples, their motion, the optics and the detector."""

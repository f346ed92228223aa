"""Drawn scenes and simulated detectors."""

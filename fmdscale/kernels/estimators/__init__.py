"""Noise estimators. Each turns a stack's frames into `Evidence`; `fit_noise` pools that into a model."""

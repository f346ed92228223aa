"""Calibrating a camera whose pixels differ, and noticing one that needs it."""

"""Whole analyses that combine the operations: simulation, surveys, camera calibration, benchmarks and reports."""

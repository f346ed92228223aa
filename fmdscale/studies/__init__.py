"""Simulation, benchmarks and reports, built from the layers below."""

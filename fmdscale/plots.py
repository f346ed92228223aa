"""The report's plots, as functions that return matplotlib figures."""

from fmdscale.studies.plots import before_after, bleaching, clipping, drift, spectrum, variance

__all__ = ["before_after", "bleaching", "clipping", "drift", "spectrum", "variance"]

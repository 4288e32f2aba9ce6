"""Scenario files, grids, replications and workers."""

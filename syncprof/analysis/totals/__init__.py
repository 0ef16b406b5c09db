"""Adds timelines up into totals whose size does not grow with the run."""

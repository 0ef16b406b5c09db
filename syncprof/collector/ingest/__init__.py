"""Turns raw records into timelines and totals.

It has no clock, and touches no file or process.
"""

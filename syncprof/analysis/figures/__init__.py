"""Turns a recording's totals into a profile."""

"""Combines the profiles of a job's processes."""

"""Finds the critical path of the program as it would run without the profiler."""

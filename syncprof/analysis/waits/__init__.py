"""Finds each wait for the GPU, and the work that it waited for."""

"""Counts operators' FLOPs and memory traffic, and compares them with the GPU's peaks."""

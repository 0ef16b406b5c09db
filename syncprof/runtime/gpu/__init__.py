"""Records what the GPU does.

There is one file for each backend, and manager.py chooses one.
"""

"""One file for each format.

They read only the profile, except the trace export, which reads the timelines.
"""

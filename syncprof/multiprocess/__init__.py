"""How a Python that did not start syncprof itself comes to record: as a child of a run,
or when it is attached to.
"""

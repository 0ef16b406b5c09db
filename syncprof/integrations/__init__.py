"""IPython, Lightning, Transformers, W&B and Ray.

Each module imports its library only when used.
"""

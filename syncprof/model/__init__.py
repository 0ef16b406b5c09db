"""Plain data that both the program and the analysis use.

Only timeline.py needs NumPy.
"""

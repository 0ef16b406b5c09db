"""What runs inside the program.

It records and sends; it imports nothing heavy, and analyses nothing.
"""

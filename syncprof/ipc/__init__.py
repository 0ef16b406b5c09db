"""The memory that a program shares with its collector.

It is private, and has no version.

Memory rather than a pipe: the program needs no thread and no descriptor for it, never
waits to write, and leaves all that it wrote behind however it dies.
"""

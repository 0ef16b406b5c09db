"""One file for each code. Its `find` yields findings, and its docstring says when."""

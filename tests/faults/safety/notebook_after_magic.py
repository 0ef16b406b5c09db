"""In a notebook, a decorated function reports after each cell, also after a magic."""

import nbclient
import nbformat

cells = [
    "%load_ext syncprof\nfrom syncprof import syncprof",
    "%syncprof -q sum(range(9))",
    "@syncprof\ndef f():\n    return sum(range(10**6))\nf();",
    "f();",
]
book = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
nbclient.NotebookClient(book, kernel_name="python3").execute()
assert [len(cell.outputs) for cell in book.cells] == [0, 0, 1, 1]

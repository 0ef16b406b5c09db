"""Seconds from the given moment to this program's first line."""

import sys
import time

print((time.time_ns() - int(sys.argv[1])) / 1e9)

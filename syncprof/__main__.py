import sys

from syncprof.cli import main

sys.exit(main())

"""stopwatch.py COMMAND... runs it, then prints its seconds and the peak megabytes of its largest process.

A child's peak starts at its parent's, so the parent must be as small as this.
"""

import resource
import subprocess
import sys
import time

start = time.perf_counter()
status = subprocess.call(sys.argv[1:])
print(f"\n{time.perf_counter() - start} {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024}")
sys.exit(status)

"""The release, and when this process began to import it. Every layer may read both."""

import time

__version__ = "0.1.0"
IMPORTED_AT_NS = time.time_ns()

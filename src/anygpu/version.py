import time

__version__ = "0.1.0"
# A source file that has changed since may not be the code that is running.
IMPORTED_AT = time.time()

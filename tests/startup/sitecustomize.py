"""Python runs this as each process of the tests starts. Most of them do little but import torch or Ray, and exit.

The cycle collector takes much of that time, in passes over modules that stay until the process ends.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)

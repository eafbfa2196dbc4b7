"""The only code that imports ComfyUI."""

import time

STARTED = time.time_ns()  # code that changes after this is not the code that runs

"""As a job's `sitecustomize`, it slows down the run's folder for the agent that writes there."""

import os
import sys
import time


def _slow_down(event, arguments):
    """Each checkpoint takes $SAVE_SECONDS. While the file $HANG exists, nothing answers at all."""
    path = str(arguments[0]) if arguments and (event == "open" or event.startswith("os.")) else ""
    if path.startswith(os.environ.get("LOCKSTEP_RUN_DIR", "\0")):
        while os.path.exists(os.environ.get("HANG", "")):
            time.sleep(0.05)
        if event == "os.rename" and ".chunks.bin." in path:
            time.sleep(float(os.environ.get("SAVE_SECONDS", 0)))


sys.addaudithook(_slow_down)

"""With this folder on PYTHONPATH, each rank gets the stand-in as it leaves the fork server."""

import os
import sys


def _install():
    if "lockstep.recovery.forkserver" in sys.modules:
        from tests.gpu import stand_in

        stand_in.install()


os.register_at_fork(after_in_child=_install)

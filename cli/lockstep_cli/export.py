"""`lockstep export`: a checkpoint as one file that `torch.load` reads."""

import argparse
import tempfile
from pathlib import Path

from lockstep import BadInput
from lockstep.storage.folder import Folder
from lockstep_api.text import printable
from lockstep_cli import exit_codes
from lockstep_client.errors import UsageError
from lockstep_client.local_run import require_trainer


def export(options: argparse.Namespace) -> int:
    target: Path = options.output
    if target.exists() and not options.force:
        raise UsageError(f"{target} exists: choose another --output, or add --force")
    require_trainer()
    import torch

    from lockstep.state.export import read_whole

    try:
        path, state = read_whole(Folder(options.run), options.step)
    except BadInput as error:
        raise UsageError(str(error)) from None
    except OSError as error:
        raise UsageError(f"cannot read the run: {error}") from None
    try:
        # Aside first, so that a full disk replaces nothing.
        with tempfile.TemporaryDirectory(prefix=".export-", dir=target.absolute().parent) as aside:
            torch.save(state, written := Path(aside, target.name))
            written.replace(target)
    except (OSError, RuntimeError) as error:
        raise UsageError(f"cannot write {target}: {error}; choose another --output") from None
    print(printable(f"{path} is in {target}"))
    return exit_codes.SUCCEEDED

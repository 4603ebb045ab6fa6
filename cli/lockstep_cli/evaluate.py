"""`lockstep evaluate`: scores finished runs."""

import argparse
import json
import math
import os
import sys
import traceback
from pathlib import Path
from typing import Any

from lockstep import BadInput, notices
from lockstep.agent.hash_seed import fix_hash_seed
from lockstep_api.text import printable
from lockstep_cli import exit_codes
from lockstep_client.errors import UsageError
from lockstep_client.local_run import require_trainer
from lockstep_client.manifest import apply_setting


def evaluate(options: argparse.Namespace) -> int:
    params: dict[str, Any] = {}
    for setting in options.param:
        apply_setting(params, setting)
    require_trainer()
    if fix_hash_seed():
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
    from lockstep.training.ensemble import evaluate_runs

    notices.send_to(lambda text: print(printable(text), file=sys.stderr))
    sys.path.insert(0, str((options.files or Path.cwd()).absolute()))
    try:
        metrics = evaluate_runs(options.runs, options.weights, options.average, params)
    except BadInput as error:
        raise UsageError(str(error)) from None
    except OSError as error:
        raise UsageError(f"cannot read the run: {error}") from None
    except Exception:
        print(printable(traceback.format_exc()), file=sys.stderr)
        return exit_codes.FAILED
    if options.json:
        print(json.dumps({name: v if math.isfinite(v) else None for name, v in metrics.items()}))
    else:
        for name, value in metrics.items():
            print(f"{printable(name):<28}{value:.6g}")
    return exit_codes.SUCCEEDED

"""`lockstep convert`: another operator's job as a TrainingJob, and what did not come along."""

import argparse
import json
import sys
from typing import Any

from pydantic import ValidationError

from lockstep_api import API_VERSION, KIND, problems
from lockstep_api.spec import Spec
from lockstep_api.text import printable
from lockstep_cli import exit_codes
from lockstep_cli.output import print_object
from lockstep_client.conversion import CONVERTERS
from lockstep_client.conversion.common import Conversion
from lockstep_client.conversion.shapes import Unfit
from lockstep_client.errors import UsageError
from lockstep_client.manifest import find_object, read_objects


def _kinds(objects: list[dict[str, Any]]) -> list[str]:
    """A plain Job beside a training job is its helper, such as one that downloads the data."""
    others = [kind for kind in CONVERTERS if kind != "Job"]
    return others if any(one.get("kind") in others for one in objects) else list(CONVERTERS)


def convert(options: argparse.Namespace) -> int:
    path = options.manifest
    objects = read_objects(path)
    source = find_object(objects, path, *_kinds(objects))
    try:
        conversion = Conversion(source)
        CONVERTERS[source["kind"]](conversion)
        metadata = conversion.finish()
        Spec.model_validate(conversion.spec)
    except ValidationError as error:
        details = problems.describe(error, Spec, "spec")
        raise UsageError(f"{path} does not fit a TrainingJob: {details}") from None
    except Unfit as error:
        raise UsageError(f"{path}: {error}") from None
    job = {"apiVersion": API_VERSION, "kind": KIND, "metadata": metadata, "spec": conversion.spec}
    print_object(json.loads(json.dumps(job)), options.format or "yaml")
    others = [one for one in objects if one is not source]
    for note in (*conversion.notes, *(f"not carried over: the {o.get('kind')}" for o in others)):
        print(printable(note), file=sys.stderr)
    return exit_codes.SUCCEEDED

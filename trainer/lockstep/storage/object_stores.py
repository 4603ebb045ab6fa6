"""Opens S3, Google Cloud Storage and Azure Blob, and reads their libraries' errors."""

import os
from typing import Any

import fsspec

from lockstep.errors import BadInput
from lockstep_api.stores import STORES

# A store that does not answer must soon become an error that the status can show.
_IMPATIENT: dict[str, dict[str, Any]] = {
    "s3fs": {
        "config_kwargs": {"connect_timeout": 5, "read_timeout": 60, "retries": {"max_attempts": 1}}
    },
    "adlfs": {"connection_timeout": 5, "read_timeout": 60},
}


def connect(url: str, *, retries: bool) -> Any:
    store = STORES[url.partition("://")[0]]
    options = {"use_listings_cache": False} | ({} if retries else _IMPATIENT.get(store.package, {}))
    if store.package == "gcsfs":
        # Left to itself, it stays anonymous for good if the metadata server is late once.
        options["token"] = "anon" if os.environ.get("STORAGE_EMULATOR_HOST") else "google_default"
    try:
        file_system = fsspec.url_to_fs(url, **options)[0]
    except ImportError:
        raise BadInput(f"{url} needs the package {store.package}: install it") from None
    except ValueError as error:
        raise BadInput(f"cannot use {url}: {error}; check {store.credentials}") from None
    if store.package == "s3fs" and not retries:
        file_system.retries = 1
    return file_system


def is_refusal(error: Exception) -> bool:
    """Wrong credentials, or no such bucket. Only s3fs raises PermissionError for the first."""
    status = getattr(error, "status_code", None) or getattr(error, "code", None)
    return status in (401, 403, 404) or str(error).startswith("Forbidden: ")

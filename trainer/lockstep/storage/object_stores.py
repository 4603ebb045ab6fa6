"""Opens S3, Google Cloud Storage and Azure Blob, and reads their libraries' errors."""

import functools
import os
import ssl
from typing import Any

import fsspec

from lockstep.errors import BadInput
from lockstep_api.stores import STORES

# A store that does not answer must soon become an error that the status can show.
_IMPATIENT: dict[str, dict[str, Any]] = {
    "s3fs": {
        "config_kwargs": {
            "connect_timeout": 5,
            "read_timeout": 60,
            "retries": {"max_attempts": 1},
            "max_pool_connections": 64,  # for several files' parts, and the requests beside them
        }
    },
    "adlfs": {"connection_timeout": 5, "read_timeout": 60},
}


def package_of(url: str) -> str:
    return STORES[url.partition("://")[0]].package


@functools.cache
def _trust_certifi() -> None:
    """The agent's own Python looks for certificates where Debian has them, in any image. Of the
    stores' libraries, only S3's brings its own."""
    if ssl.get_default_verify_paths().cafile or "SSL_CERT_DIR" in os.environ:
        return
    import certifi  # of the `cloud` extra

    load_defaults = ssl.SSLContext.set_default_verify_paths

    def load_both(context: ssl.SSLContext) -> None:
        load_defaults(context)
        context.load_verify_locations(certifi.where())

    ssl.SSLContext.set_default_verify_paths = load_both  # type: ignore[method-assign,assignment]


def connect(url: str, *, retries: bool) -> Any:
    store = STORES[url.partition("://")[0]]
    options = {"use_listings_cache": False} | ({} if retries else _IMPATIENT.get(store.package, {}))
    if store.package == "gcsfs":
        # Left to itself, it stays anonymous for good if the metadata server is late once.
        options["token"] = "anon" if os.environ.get("STORAGE_EMULATOR_HOST") else "google_default"
    try:
        if store.package != "s3fs":
            _trust_certifi()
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

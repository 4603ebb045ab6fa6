"""The object stores that a URL may name. fsspec has a file system for each scheme."""

from typing import NamedTuple


class Store(NamedTuple):
    package: str
    credentials: str
    """Where its library looks for them, for messages."""


_AZURE = Store(
    "adlfs", "AZURE_STORAGE_CONNECTION_STRING, or AZURE_STORAGE_ACCOUNT_NAME and a login"
)
STORES = {
    "s3": Store("s3fs", "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL"),
    "gs": Store("gcsfs", "GOOGLE_APPLICATION_CREDENTIALS, or gcloud's application default login"),
    "az": _AZURE,
    "abfs": _AZURE,
    "abfss": _AZURE,
}
URL_PATTERN = rf"^({'|'.join(STORES)})://[^/\s]+(/\S*)?$"
A_URL = "an s3://, gs:// or az:// URL"


def scheme_of(location: str) -> str | None:
    """None for a path, and for a URL of any other kind."""
    scheme, is_url, _ = location.partition("://")
    return scheme if is_url and scheme in STORES else None

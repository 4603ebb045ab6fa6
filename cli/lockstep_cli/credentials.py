"""Recognises files that hold credentials. Anyone who may view a job can read its small files."""

import re
from pathlib import Path

_NAMES = re.compile(
    r"""(?ix)
    id_(rsa|dsa|ecdsa|ed25519)(?!.*\.pub$).*
    | .*\.(pem|key|ppk|p12|pfx|jks|keystore|kdbx|keytab|ovpn|env|kubeconfig|tfstate|tfvars|secret)
    | kubeconfig([-_.](?!py$|sh$|md$).*)? | _?netrc | htpasswd
    | (kaggle|.*service[-_]?account.*)\.json
    | (.*[-_.])? (secrets?|credentials?|passwords?|api[-_]?keys?|(access|auth|hf|api)[-_]?token)
      (\.(json|ya?ml|toml|ini|cfg|conf|txt|csv))?
    | token(\.(txt|json))?
    """
)
_CONTENT = re.compile(
    rb"""(?mx)
    -----BEGIN[ A-Z]*PRIVATE\ KEY | ^PuTTY-User-Key-File | ^AGE-SECRET-KEY-
    | "type":\s*"(service_account|authorized_user)" | "client_secret":\s*"[^"]
    | ^\s*client-key-data: | ^kind:\s*Secret\s*$ | ^current-context:
    | (?i:aws_secret_access_key)["']?\s*[=:]\s*["']?[A-Za-z0-9/+]{40}
    | \b(hf_[A-Za-z0-9]{34}|gh[pousr]_[A-Za-z0-9]{36}|github_pat_\w{40}|sk-[-\w]{40})
    """
)
# The job could not run without its code, and a data set may quote anything.
_CODE = ".py", ".pyi", ".ipynb", ".sh"
_MAX_BYTES = 64 * 1024


def is_credential(path: Path) -> bool:
    """By its name, or by what a small file holds."""
    if _NAMES.fullmatch(path.name) and path.suffix not in _CODE:
        return True
    if path.suffix in _CODE or path.stat().st_size > _MAX_BYTES:
        return False
    return bool(_CONTENT.search(path.read_bytes()))

"""Recognises files that hold credentials. Anyone who may view a job can read its small files."""

import re
from pathlib import Path

_NAMES = re.compile(
    r"""(?ix) (
    id_(rsa|dsa|ecdsa|ed25519)(?!.*\.pub$).*
    | .*\.(pem|key|ppk|p12|pfx|jks|keystore|kdbx|keytab|ovpn|env|kubeconfig|tfstate|tfvars|secret)
    | kubeconfig([-_.](?!md$).*)? | _?netrc | htpasswd | env\.(local|prod|production)
    | (kaggle|.*service[-_]?account.*)\.json
    | ( (.*[-_.])? (secrets?|credentials?|passwords?|api[-_]?keys?|access[-_]?keys?)
        ([-_.](prod|production|dev|staging|local))?
      | (.*[-_.])? (access|auth|api|hf|huggingface|wandb|github|gh|gitlab|openai)[-_]?(token|key)
      | token
      ) (\.(json|ya?ml|toml|ini|cfg|conf|txt|csv))?
    ) (\.(bak|backup|old|orig|local)|~)?
    """
)
_FOLDERS = "secrets", "credentials"
_CONTENT = re.compile(
    rb"""(?mx)
    -----BEGIN[ A-Z]*PRIVATE\ KEY | ^PuTTY-User-Key-File | ^AGE-SECRET-KEY-
    | "type":\s*"(service_account|authorized_user)" | "client_secret":\s*"[^"]
    | ^\s*client-key-data: | ^kind:\s*Secret\s*$ | ^current-context:
    | "auths":\s*\{ | \bAKIA[0-9A-Z]{16}\b
    | (?i:secret_access_key)["']?\s*[=:]\s*["']?[A-Za-z0-9/+]{40}
    | \b(hf_[A-Za-z0-9]{34}|gh[pousr]_[A-Za-z0-9]{36}|github_pat_\w{40}|sk-[-\w]{40})
    """
)
# The job could not run without its code, and a data set may quote anything.
_CODE = ".py", ".pyi", ".ipynb", ".sh"
_MAX_BYTES = 64 * 1024


def is_credential(path: Path) -> bool:
    """By its name, or by what a small file holds."""
    if path.suffix in _CODE:
        return False
    if _NAMES.fullmatch(path.name) or path.parent.name.lower() in _FOLDERS:
        return True
    return path.stat().st_size <= _MAX_BYTES and bool(_CONTENT.search(path.read_bytes()))

"""Copies this interpreter, its standard library and the C libraries that it needs into one folder.

The Dockerfile runs it. `FOLDER/lib/ld.so --library-path FOLDER/lib FOLDER/python3` then works in
any Linux image of the same architecture, and imports from `FOLDER/packages` alone. A second folder
holds further packages, for pods that copy it over the first.
"""

import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

UNUSED = "site-packages", "dist-packages", "test", "idlelib", "ensurepip", "lib2to3", "config-*"
UNUSED += "tkinter", "_tkinter*", "_test*", "pydoc_data", "sitecustomize.py", "*.opt-?.pyc"


def main(folder: Path, further: Path) -> None:
    ignore = shutil.ignore_patterns(*UNUSED)
    shutil.copytree(sysconfig.get_path("stdlib"), folder / "stdlib", ignore=ignore)
    shutil.copy(Path(sys.executable).resolve(), folder / "python3")
    # With this file Python also ignores the variables that are meant for the user's own.
    (folder / "python3._pth").write_text("stdlib\nstdlib/lib-dynload\npackages\n")
    binaries = [Path(sys.executable).resolve(), *folder.rglob("*.so"), *further.rglob("*.so")]
    needs = subprocess.run(["ldd", *binaries], capture_output=True, text=True).stdout
    (folder / "lib").mkdir()
    for path in map(Path, set(re.findall(r"(/\S+) \(0x", needs))):
        if not (path.is_relative_to(folder) or path.is_relative_to(further)):
            shutil.copy(
                path, folder / "lib" / ("ld.so" if path.name.startswith("ld-") else path.name)
            )
    # botocore describes hundreds of services, and each pod would copy them all.
    for service in (folder / "packages/botocore/data").iterdir():
        if service.is_dir() and service.name not in ("s3", "sts", "sso", "sso-oidc"):
            shutil.rmtree(service)
    # A copy has new times, and a read-only one could never replace a stale cache.
    compile_all = "compileall", "-q", "-f", "--invalidation-mode=unchecked-hash", folder, further
    subprocess.run([sys.executable, "-m", *compile_all], check=True)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))

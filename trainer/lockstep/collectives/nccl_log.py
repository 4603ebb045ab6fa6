"""Reads NCCL's debug log, which is the only place where it names the transports that it chose."""

import os
import re
import sys

_TRANSPORT = re.compile(r" via (P2P|SHM|(?:COLL)?NET/[^/\n]+)(?:/\S*?(/GDRDMA))?")
_MEANINGS = {"P2P": "P2P (NVLink or PCIe)", "NET/Socket": "NET/Socket (TCP, without RDMA)"}


class NcclLog:
    """Captures the log, unless the user has asked NCCL for it. Make it before any NCCL call."""

    def __init__(self) -> None:
        level = os.environ.get("NCCL_DEBUG", "").upper()
        self._shows_warnings = level == "WARN"
        self._file: int | None = None
        self._offset = 0
        if level not in ("INFO", "TRACE") and "NCCL_DEBUG_FILE" not in os.environ:
            self._file = os.memfd_create("nccl-log")
            path = f"/proc/{os.getpid()}/fd/{self._file}"
            os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT", NCCL_DEBUG_FILE=path)

    def read(self) -> str:
        """What is new since the last call. Prints its warnings, if the user has asked for them."""
        if self._file is None:
            return ""
        length = max(os.fstat(self._file).st_size - self._offset, 0)
        data = os.pread(self._file, length, self._offset)
        self._offset += len(data)
        text = data.decode(errors="replace")
        if self._shows_warnings:
            sys.stdout.writelines(line for line in text.splitlines(True) if "NCCL WARN" in line)
        return text


def transports(log: str) -> str:
    names = sorted({name + direct for name, direct in _TRANSPORT.findall(log)})
    return ", ".join(_MEANINGS.get(name, name) for name in names)

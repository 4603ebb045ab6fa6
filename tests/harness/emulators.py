"""Emulators of Google Cloud Storage and Azure Blob on loopback, each with a bucket `runs`."""

import base64
import contextlib
import fcntl
import os
import socket
import subprocess
import sys

from tests.harness.tools import CACHE
from tests.harness.waiting import free_port, wait_for

_AZURITE = "azurite@3.35.0"  # the last for Node.js 20


@contextlib.contextmanager
def _serving(command, folder, env=None):
    folder.mkdir()
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(
            command, cwd=folder, env=os.environ | (env or {}), stdout=log, stderr=log
        )
    try:
        yield (folder / "log").read_text
    finally:
        process.kill()
        process.wait()


@contextlib.contextmanager
def google(folder):
    """Yields the variables that lead there, and nowhere else."""
    port = free_port()
    command = [sys.executable, "-m", "gcp_storage_emulator", "start", "--host=127.0.0.1"]
    with _serving(
        [*command, f"--port={port}", "--in-memory", "--default-bucket=runs"], folder
    ) as log:
        wait_for(lambda: _listens(port), "the emulator", 60, log)
        yield {
            "STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{port}",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",  # which would use gRPC
            "NO_GCE_CHECK": "true",
        }


@contextlib.contextmanager
def azure(folder):
    from azure.storage.blob import BlobServiceClient

    port, key = free_port(), base64.b64encode(b"secret").decode()
    command = [_azurite(), "--blobHost=127.0.0.1", f"--blobPort={port}", "--inMemoryPersistence"]
    command += ["--disableTelemetry", "--skipApiVersionCheck", "--silent"]
    with _serving(command, folder, {"AZURITE_ACCOUNTS": f"test:{key}"}) as log:
        wait_for(lambda: _listens(port), "Azurite", 60, log)
        endpoint = f"BlobEndpoint=http://127.0.0.1:{port}/test"
        connection = f"DefaultEndpointsProtocol=http;AccountName=test;AccountKey={key};{endpoint}"
        BlobServiceClient.from_connection_string(connection).create_container("runs")
        yield {"AZURE_STORAGE_CONNECTION_STRING": connection}


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _azurite():
    (prefix := CACHE / _AZURITE).mkdir(parents=True, exist_ok=True)
    with (prefix / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (prefix / "complete").exists():
            options = "--ignore-scripts", "--no-audit", "--no-fund", "--before=2026-12-01"
            subprocess.run(["npm", "install", f"--prefix={prefix}", *options, _AZURITE], check=True)
            (prefix / "complete").touch()
    return prefix / "node_modules/.bin/azurite-blob"

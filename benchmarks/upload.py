"""A checkpoint's way to the test S3 server and back, beside rclone and boto3's transfer manager.

GIBIBYTES="1 4" chooses the sizes, and ROUNDS=3 the samples. The peers read a file in memory too.
"""

import contextlib
import io
import os
import shutil
import subprocess
import sys
import time
from statistics import median

import torch

from benchmarks.launch import spread
from lockstep.protocol.archive import Archive
from lockstep.storage import checkpoints
from lockstep.storage.folder import Folder
from tests.harness import tools
from tests.harness.s3 import S3Server
from tests.harness.snapshots import file_of, new_file

ROUNDS = int(os.environ.get("ROUNDS", 3))
BOTO3 = """
import boto3, sys, time
client, began = boto3.client("s3"), time.monotonic()
if sys.argv[1] == "up":
    client.upload_file(sys.argv[2], "runs", "boto3/file")
else:
    client.download_file("runs", "boto3/file", sys.argv[2])
print(time.monotonic() - began)
"""


def timed(call, *arguments):
    began = time.monotonic()
    call(*arguments)
    return time.monotonic() - began


def contenders(file, copy, env):
    """Each takes "up" or "down", and returns its seconds."""
    peers = tools.environment("upload-peers", ["rclone", "boto3"]) / "bin"
    source = f"/proc/{os.getpid()}/fd/{file.descriptor}"
    remote = (
        f":s3,provider=SeaweedFS,env_auth,endpoint='{env['AWS_ENDPOINT_URL']}':runs/rclone/file"
    )
    folder = Folder("s3://runs")

    def lockstep(way):
        if way == "up":
            return timed(checkpoints.upload, folder, "lockstep", Archive.of(file), {})
        return timed(checkpoints.download, folder, "lockstep", new_file)

    def boto3(way):
        command = peers / "python", "-c", BOTO3, way, source if way == "up" else copy
        return float(subprocess.check_output(command))

    def rclone(way):
        ends = (source, remote) if way == "up" else (remote, copy)
        options = "--copy-links", "--s3-no-check-bucket", "--s3-disable-checksum", "--config="
        options += "--s3-chunk-size=16M", "--s3-upload-concurrency=8", "--ignore-checksum"
        return timed(subprocess.check_call, [peers / "rclone", "copyto", *options, *ends])

    return lockstep, boto3, rclone


def measure(folder, gibibytes):
    file = file_of({"w": torch.rand(int(gibibytes * 2**28))})
    rates = {}
    for round in range(ROUNDS):
        # A new server for each round, or the disk would have to hold every upload.
        server = S3Server(folder, volume_megabytes=2048).start()
        copy = f"/dev/shm/lockstep-benchmark-{os.getpid()}"
        os.environ.update(server.env)
        os.environ.pop("AWS_CA_BUNDLE", None)  # which rclone cannot use without TLS
        type(server.files).clear_instance_cache()
        try:
            # A new server takes seconds to make its volumes, which would count against the first.
            Folder("s3://runs").upload("first", io.BytesIO(bytes(2**28)), 2**28)
            turns = contenders(file, copy, server.env) * 2
            for contender in turns[round % 3 :][:3]:
                for way in ("up", "down"):
                    os.sync()
                    rate = file.size / contender(way) / 1e6
                    rates.setdefault(way, {}).setdefault(contender.__name__, []).append(rate)
                Folder("s3://runs").remove(contender.__name__)
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(copy)
        finally:
            server.stop()
            shutil.rmtree(folder)
    return rates


def main(folder):
    for gibibytes in map(float, os.environ.get("GIBIBYTES", "1 4").split()):
        for way, rates in measure(folder / "s3", gibibytes).items():
            best = max(median(rates[name]) for name in ("boto3", "rclone"))
            listed = ", ".join(f"{name} {spread(some, '.0f')}" for name, some in rates.items())
            ratio = median(rates["lockstep"]) / best
            print(f"  {gibibytes:g} GiB {way}, MB/s: {listed}; {ratio:.2f} of the faster peer")
            sys.stdout.flush()

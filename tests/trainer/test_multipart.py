"""Large files on their way to storage and back."""

import io
import os
import random
import shutil
import subprocess
import sys
import threading
import time
from collections import Counter

import fsspec
import pytest

from lockstep.protocol.snapshots import Snapshot, StateVersion
from lockstep.storage import background, multipart
from lockstep.storage import writer as writers
from lockstep.storage.checkpoint_writer import Share
from lockstep.storage.fences import Author
from lockstep.storage.folder import Folder
from tests.agent.test_supervisor import job
from tests.harness import emulators
from tests.harness.snapshots import file_of

PART = 5 * 2**20  # the smallest that S3 takes


@pytest.fixture
def use(monkeypatch):
    def use(scheme, env, part_bytes):
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        fsspec.get_filesystem_class(scheme).clear_instance_cache()
        monkeypatch.setattr(multipart, "PART_BYTES", part_bytes)
        monkeypatch.setattr(multipart, "_RETRY_SECONDS", (0, 0))

    return use


def comes_back(folder, data):
    folder.upload("a/file", io.BytesIO(data), len(data))
    return b"".join(folder.read_pieces("a/file")) == data and folder.files("a") == ["a/file"]


def test_s3_parts_travel_together_within_their_memory_and_each_is_retried(s3, use, monkeypatch):
    use("s3", s3.env, PART)
    data, put, tries = random.Random(0).randbytes(5 * PART + 1), multipart._S3Parts.put, Counter()
    together, under_way, most = threading.Barrier(3), set(), []

    def put_badly(parts, number, data):
        tries[number] += 1
        under_way.add(number)
        most.append(len(under_way))
        if number <= 3 and tries[number] == 1:
            together.wait(60)
        if number == 2 and tries[number] <= failures:
            raise ConnectionResetError
        answer = put(parts, number, data)
        under_way.remove(number)
        return answer

    monkeypatch.setattr(multipart._S3Parts, "put", put_badly)
    folder, failures = Folder("s3://runs/team", buffer_bytes=lambda: 6 * PART), 2
    assert comes_back(folder, data)
    assert max(most) == 3 and tries == {1: 1, 2: 3, 3: 1, 4: 1, 5: 1, 6: 1}

    failures = 3
    tries.clear()
    with pytest.raises(ConnectionResetError):
        folder.upload("b", io.BytesIO(data), len(data))
    assert not folder.exists("b") and not s3.files.list_multipart_uploads("runs")


@pytest.mark.soak
@pytest.mark.parametrize(("url", "emulator"), [("gs", emulators.google), ("az", emulators.azure)])
def test_google_and_azure_take_many_parts(use, tmp_path, unavailable, url, emulator):
    if not shutil.which("npm"):
        unavailable("Azurite needs Node.js")
    with emulator(tmp_path / "emulator") as env:
        use(url, env, 1000)
        assert comes_back(Folder(f"{url}://runs/team"), random.Random(0).randbytes(70_500))


def test_a_file_that_is_replaced_meanwhile_is_not_mixed_with_the_new_one(tmp_path, use):
    use("file", {}, 4)
    (folder := Folder(str(tmp_path))).write("best.pt", b"old weights")
    pieces = folder.read_pieces("best.pt")
    next(pieces)
    folder.write("best.pt", b"newer weights")
    with pytest.raises(OSError, match="was replaced"):
        list(pieces)


@pytest.mark.parametrize("keeps_moving", [True, False])
def test_the_last_save_is_waited_for_while_its_bytes_move(tmp_path, use, monkeypatch, keeps_moving):
    def read_slowly(offset, memories, on_progress):
        time.sleep(0.05) if keeps_moving or offset < 500 or offset > 20_000 else released.wait()
        type(file).fill(file, offset, memories)

    use("file", {}, 8192)
    monkeypatch.setattr(background, "STALL_SECONDS", 1)
    monkeypatch.setattr(writers, "RETRY_SECONDS", 0)
    file, released = file_of({"text": "x" * 400_000}), threading.Event()
    file.fill = read_slowly
    writer = writers.Writer(Folder(str(tmp_path)), job(), print, lambda: None)
    snapshot = Snapshot("id", StateVersion(5, 0, 1), file.size)
    writer.checkpoints.add(Share(snapshot, file, Author("uid", 1, 1)))
    error = writer.flush_for(1, retries=False, is_final=False)
    assert (error is None, writer.status.saved_step == 5) == (keeps_moving, keeps_moving)
    released.set()


def test_google_is_trusted_in_an_image_with_its_certificates_elsewhere():
    code = """
import ssl
from lockstep.storage import object_stores
assert not ssl.create_default_context().get_ca_certs()
object_stores.connect("gs://runs", retries=False)
from aiohttp import connector
assert connector._SSL_CONTEXT_VERIFIED.get_ca_certs()
"""
    env = {name: value for name, value in os.environ.items() if name != "SSL_CERT_DIR"}
    env |= {"SSL_CERT_FILE": "/absent", "STORAGE_EMULATOR_HOST": "http://127.0.0.1:1"}
    env |= {"GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false", "NO_GCE_CHECK": "true"}
    subprocess.run([sys.executable, "-c", code], env=env, check=True)

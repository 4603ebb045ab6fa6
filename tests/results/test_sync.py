"""A worker's files on their way to a store and into its successor, with real servers."""

import http.client
import os
import shutil
import socket
import threading
from pathlib import Path

import pytest

from lockstep.results import scanning, server
from lockstep.results.client import ResultsClient
from lockstep.results.disk import Disk
from lockstep.results.folder_store import FolderStore
from lockstep.results.sync import ResultsSync
from lockstep_api.results import ResultsSettings
from tests.harness.projects import write_tree
from tests.harness.waiting import free_port, wait_for

SECRET = b"secret"


@pytest.fixture(autouse=True)
def only_on_request(monkeypatch):
    monkeypatch.setattr("lockstep.results.sync._LOOK_SECONDS", 10**6)
    monkeypatch.setattr("lockstep.results.sync._LONGEST_LOOK_SECONDS", 10**6)


def results_pod(folder, limit=10**9):
    listener = socket.create_server(("127.0.0.1", 0))
    server.serve(listener, Disk(folder, limit), SECRET)
    return listener.getsockname()


@pytest.fixture(params=["results pod", "claim", "bucket"])
def store(request, tmp_path, monkeypatch):
    if request.param == "results pod":
        return ResultsClient(results_pod(tmp_path / "kept"), SECRET)
    if request.param == "claim":
        return FolderStore(str(tmp_path / "kept"))
    s3 = request.getfixturevalue("s3")
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("s3fs.S3FileSystem.cachable", False)
    return FolderStore("s3://runs/a")


class Pod:
    def __init__(self, folder, store, generation=0, given=None, run_folder=None):
        folder.mkdir()
        self.folder = write_tree(folder, given or {})
        settings = ResultsSettings("uid", None, [f"{folder}/mounted"])
        self.sync = ResultsSync(settings, store, folder.name, folder, run_folder)
        self.sync.generation = generation

    def write(self, files):
        for name, content in files.items():
            write_tree(self.folder, {name: content})
        return self.push()

    def push(self):
        self.sync.push(0).result()
        return self.sync.trouble

    def pull(self):
        self.sync.pull().result()
        files = (path for path in self.folder.rglob("*") if path.is_file())
        return {path.relative_to(self.folder).as_posix(): path.read_text() for path in files}


def test_a_successor_finds_what_the_script_wrote_and_nothing_else(store, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "a"))
    first = Pod(tmp_path / "a", store, given={"train.py": "old code", "config": "as given"})
    written = {"out/step 1/é [1]%20?.pt": "1", "out/.done": "", "config": "changed"}
    private = ".netrc", "out/__pycache__/a", ".cache/a", "mounted/a", "env/pyvenv.cfg"
    assert first.write(written | dict.fromkeys(private, "") | {"old/a": "0"}) is None
    (first.folder / "old/a").unlink()
    (first.folder / "last").symlink_to("out/step 1")
    first.push()

    second = Pod(tmp_path / "b", store, 1, given={"train.py": "code", "config": "as given"})
    assert second.pull() == written | {"train.py": "code"}
    assert os.readlink(second.folder / "last") == "out/step 1"

    # The first comes back from a partition, and does not know that it was replaced.
    second.write({"config": "newest"})
    first.write({"config": "stale"})
    assert Pod(tmp_path / "c", store, 2).pull()["config"] == "newest"


def test_a_file_that_changes_while_it_is_sent_never_replaces_a_whole_one(store, tmp_path):
    pod = Pod(tmp_path / "a", store)
    pod.write({"last.pt": "whole"})
    put = store.put

    def put_during_a_save(name, *rest):
        (pod.folder / "last.pt").write_text("ha")
        return put(name, *rest)

    store.put = put_during_a_save
    assert pod.write({"last.pt": "newer"}) == "files are still being written"
    assert Pod(tmp_path / "b", store).pull() == {"last.pt": "whole"}


@pytest.fixture
def client(tmp_path):
    return ResultsClient(results_pod(tmp_path / "kept", limit=100), SECRET)


def test_a_folder_whose_upload_was_cut_short_is_not_restored(client, tmp_path):
    pod = Pod(tmp_path / "a", client)
    pod.write({"out/1/model": "1", "out/1/state": "1"})
    put = client.put

    def die_at_the_state(name, *rest):
        if name.endswith("state"):
            raise ConnectionError("the node is gone")
        return put(name, *rest)

    client.put = die_at_the_state
    assert pod.write({"out/2/model": "2", "out/2/state": "2"}) == "the node is gone"
    client.put = put
    Pod(tmp_path / "peer", client).write({"out/2/other shard": "2"})
    successor = Pod(tmp_path / "b", client)
    assert successor.pull() == {"out/1/model": "1", "out/1/state": "1"}
    successor.write({"out/2/model": "2", "out/2/state": "2"})
    assert len(Pod(tmp_path / "c", client).pull()) == 5


def test_a_log_that_never_rests_is_copied_and_holds_nothing_up(tmp_path, monkeypatch):
    monkeypatch.setattr("lockstep.results.sync._LOOK_SECONDS", 0.05)
    monkeypatch.setattr("lockstep.results.mirror._LOG_WAIT_SECONDS", 0.2)
    monkeypatch.setattr("lockstep.results.mirror._LONGEST_WAIT_SECONDS", 10**6)
    client = ResultsClient(results_pod(tmp_path / "kept"), SECRET)
    folder, ended = Pod(tmp_path / "a", client).folder, threading.Event()

    def log():
        with write_tree(folder, {"out/last.pt": "1"}).joinpath("out/log").open("wb", 0) as stream:
            while not ended.wait(0.001):
                stream.write(b"line\n")

    (logging := threading.Thread(target=log)).start()
    try:
        whole = ["workdir/out/last.pt", "workdir/out/log"]
        wait_for(lambda: sorted(client.versions("workdir")) == whole, "the copies")
    finally:
        ended.set()
        logging.join()


def test_cleaning_up_never_removes_what_another_worker_wrote(client, tmp_path):
    first, second = Pod(tmp_path / "a", client), Pod(tmp_path / "b", client)
    second.write({"model": "a draft"})
    first.write({"model": "final", "notes": "first's"})
    second.write({"notes": "a draft"})
    for name in ("model", "notes"):
        (second.folder / name).unlink()
    second.push()
    assert first.push() is None
    assert Pod(tmp_path / "c", client).pull() == {"model": "final", "notes": "first's"}


def test_a_file_may_take_the_name_of_a_folder(client, tmp_path):
    (pod := Pod(tmp_path / "a", client)).write({"out/a": ""})
    shutil.rmtree(pod.folder / "out")
    assert pod.write({"out": "a file now"}) is None
    assert Pod(tmp_path / "b", client).pull() == {"out": "a file now"}


def test_a_pod_that_cannot_fetch_its_files_overwrites_none(client, tmp_path, monkeypatch):
    monkeypatch.setattr("lockstep.results.sync.PATIENCE_SECONDS", 0)
    Pod(tmp_path / "a", client).write({"last.pt": "step 900"})
    address, client._address = client._address, ("127.0.0.1", free_port())
    assert (blind := Pod(tmp_path / "b", client)).pull() == {}
    client._address = address
    assert "started without its files" in blind.write({"last.pt": "step 1"})
    stored = {path.parent.name: path.read_text() for path in tmp_path.glob("kept/*/last.pt")}
    assert stored == {"workdir": "step 900", "workdir-uid-b": "step 1"}


def test_a_scripts_files_in_the_run_folder_come_back_and_locksteps_own_do_not(client, tmp_path):
    first = Pod(tmp_path / "a", client, run_folder=tmp_path / "first")
    own = "checkpoints/step-000000001_run-1_generation-1_round-1/state.pt"
    write_tree(tmp_path / "first", {"checkpoints/last.pt": "1", own: "2"})
    first.write({"log": ""})
    (second := tmp_path / "second").mkdir()
    assert Pod(tmp_path / "b", client, run_folder=second).pull() == {"log": ""}
    assert [path.name for path in second.rglob("*") if path.is_file()] == ["last.pt"]


def test_past_the_limit_the_oldest_files_give_way_and_are_named(client, tmp_path):
    pod = Pod(tmp_path / "a", client)
    assert pod.write({"data/a": "x" * 40}) is None
    assert pod.write({"data/b": "x" * 40}) is None
    (peer := Pod(tmp_path / "peer", client)).pull()
    assert "no room for workdir/data/a: set spec.storage" in pod.write({"model": "y" * 40})
    assert "workdir/data/a and 1 more" in pod.write({"huge": "z" * 2_000_000})
    assert sorted(client.versions("workdir")) == ["workdir/data/b", "workdir/model"]
    assert Pod(tmp_path / "b", client).pull() == {"model": "y" * 40}  # never half a data set
    assert sorted(peer.pull()) == ["data/a", "data/b", "model"]


def test_a_folder_with_too_many_files_is_left_out_whole(client, tmp_path, monkeypatch):
    monkeypatch.setattr(scanning, "MAX_FILES", 3)
    samples = {f"out/samples/{n % 2}/{n}": "" for n in range(4)}
    trouble = Pod(tmp_path / "a", client).write(samples | {"out/model": ""})
    assert trouble.startswith("out/samples/ has more than 3 files")
    assert list(client.versions("workdir")) == ["workdir/out/model"]


def test_workers_fill_a_new_results_pod_again_with_the_newest_of_each_file(tmp_path):
    client = ResultsClient(results_pod(tmp_path / "lost"), SECRET)
    first, second = Pod(tmp_path / "a", client), Pod(tmp_path / "b", client)
    first.write({"best": "old", "log": "a"})
    second.write({"best": "new"})
    client._address = results_pod(tmp_path / "new")
    assert (second.push(), first.push()) == (None, None)
    assert Pod(tmp_path / "c", client).pull() == {"best": "new", "log": "a"}


def test_the_results_pod_asks_for_the_secret_and_stays_in_its_folder(tmp_path):
    address = results_pod(write_tree(tmp_path / "kept", {"model.pt": "weights"}))
    for method in ("GET", "PUT", "DELETE"):
        connection = http.client.HTTPConnection(*address)
        connection.request(method, "/model.pt")
        assert connection.getresponse().status == 401
    with pytest.raises(OSError, match="Unauthorized"):
        ResultsClient(address, b"wrong").versions("workdir")
    write_tree(tmp_path, {"outside": ""})
    for name in ("../outside", "a/../../outside"):
        with pytest.raises(OSError, match="Bad Request"):
            ResultsClient(address, SECRET).download(name, Path(os.devnull))
    assert (tmp_path / "kept/model.pt").read_text() == "weights"

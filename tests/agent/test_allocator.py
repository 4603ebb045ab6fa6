"""Where a copy of the state goes, and what the job is told if there is no room."""

import gc
import os
import queue
import threading
from types import SimpleNamespace

import pytest

from lockstep.agent import allocator, host_memory
from lockstep.agent.allocator import Allocator
from lockstep.protocol.rank_messages import NeedsRoom
from lockstep.protocol.shared_file import SharedFile
from lockstep.storage.background import in_background
from tests.agent.test_supervisor import job
from tests.harness.projects import write_tree

GIB = 2**30
STATUS = "Name:\tpython\nVmHWM:\t 5 kB\nVmRSS:\t 3 kB\nRssAnon:\t 1 kB\nGroups:\n"
V2 = {"sys/fs/cgroup/memory.max": "1000\n", "sys/fs/cgroup/memory.stat": "anon 100\nshmem 50"}
V1 = {
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000",
    "sys/fs/cgroup/memory/memory.stat": "total_cache 500\ntotal_rss 300",
}
INNER = {"sys/fs/cgroup/job/memory.max": "500", "sys/fs/cgroup/job/memory.stat": "anon 20"}


@pytest.mark.parametrize(
    ("cgroups", "files", "available", "used"),
    [
        ("0::/", {}, 8192, 1024),
        ("0::/", V2 | {"sys/fs/cgroup/memory.max": "max"}, 8192, 1024),
        ("0::/", V2, 850, 100),
        ("0::/job/step", V2 | INNER, 480, 20),
        ("5:cpu:/a\n4:memory:/kubepods/pod/container", V1, 700, 300),
    ],
)
def test_free_memory_is_the_machines_or_the_cgroups(tmp_path, cgroups, files, available, used):
    meminfo = "MemTotal: 99 kB\nMemAvailable: 8 kB\n"
    proc = {"proc/meminfo": meminfo, "proc/self/cgroup": cgroups, "proc/7/status": STATUS}
    write_tree(tmp_path, files | proc)
    assert host_memory.usage([7, 8], tmp_path) == (available, used, used + 2048)


@pytest.fixture
def pod(monkeypatch, tmp_path):
    """With those GiB free in memory and on its disk. Its margin is 1 GiB, on either."""

    def make(memory, disk, *, used=10, peak=10, job_peak=10, gpus=0):
        usage = host_memory.Usage(memory * GIB, used * GIB, peak * GIB)
        space = SimpleNamespace(free=disk * GIB, used=(10 - disk) * GIB)
        monkeypatch.setattr(host_memory, "usage", lambda _: usage)
        monkeypatch.setattr(allocator.shutil, "disk_usage", lambda _: space)
        monkeypatch.setattr(allocator, "_MARGIN_BYTES", 0)
        monkeypatch.setattr(allocator, "_MARGIN_OF_DISK", {False: 0, True: 0.1})
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "api")
        monkeypatch.setattr(Allocator, "_keep_sampling", lambda _: None)
        monkeypatch.setenv("LOCKSTEP_SPILL_DIR", str(tmp_path))
        made = Allocator(job(gpus), said.append)
        made.job_peak_bytes = job_peak * GIB
        return made

    make.said = said = []
    if not SharedFile.on_disk(tmp_path).is_spilled:
        pytest.skip("needs a temporary folder that is on a disk")
    return make


def place_of(pod, gibibytes, **options):
    try:
        return "disk" if pod.new_file(gibibytes * GIB, **options).is_spilled else "memory"
    except OSError:
        return None


@pytest.mark.parametrize(
    ("memory", "disk", "training", "expected"),
    [
        (5, 9, {}, "memory"),
        (4, 9, {}, "disk"),
        (4, 4, {}, None),
        (6, 9, {"used": 8}, "disk"),  # it is between two steps
        (14, 9, {"used": 0, "peak": 0}, "disk"),  # a new pod, which has heard of the peak
        (15, 9, {"used": 0, "peak": 0}, "memory"),
        # Before the job's first step.
        (21, 9, {"used": 0, "peak": 0, "job_peak": 0}, "disk"),
        (22, 9, {"used": 0, "peak": 0, "job_peak": 0}, "memory"),
        (9, 9, {"used": 0, "peak": 0, "job_peak": 0, "gpus": 1}, "memory"),
        (5, 0, {"used": 0, "peak": 0, "job_peak": 0}, "memory"),
    ],
)
def test_a_copy_of_4_gib_stays_in_memory_only_if_it_fits_beside_the_peak(
    pod, memory, disk, training, expected
):
    assert place_of(pod(memory, disk, **training), 4) == expected


def test_outside_a_pod_no_room_is_left_for_a_kubelet(pod, monkeypatch):
    pod(4, 4)
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST")
    (one := Allocator(job(), print)).job_peak_bytes = 10 * GIB
    assert place_of(one, 4) == "disk"


@pytest.mark.parametrize(("workers", "expected"), [(1, "memory"), (2, "disk")])
def test_the_workers_of_a_local_run_share_its_memory(pod, monkeypatch, workers, expected):
    pod(9, 9)
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST")
    (shared := job()).spec["workers"] = workers
    (one := Allocator(shared, print)).job_peak_bytes = 10 * GIB
    assert place_of(one, 4) == expected


def test_room_that_is_promised_counts_as_taken_until_its_file_is_gone(pod):
    one = pod(6, 9)
    first = one.new_file(4 * GIB)
    assert place_of(one, 4) == "disk"
    del first
    assert place_of(one, 4) == "memory"


def test_a_job_that_ran_out_of_memory_before_its_first_step_uses_the_disk(pod):
    (one := pod(99, 9, job_peak=0)).has_run_out = True
    assert place_of(one, 4) == "disk"


def test_the_result_is_tried_in_memory_if_it_fits_nowhere(pod):
    assert place_of(pod(4, 0), 4, is_vital=True) == "memory"


def test_a_folder_in_memory_is_no_disk(pod, monkeypatch):
    pod(4, 9)
    monkeypatch.setenv("LOCKSTEP_SPILL_DIR", "/dev/shm")
    (one := Allocator(job(), print)).job_peak_bytes = 10 * GIB
    assert place_of(one, 4) is None


@pytest.mark.parametrize(
    ("memory", "disk", "notice", "shortage"),
    [(9, 0, None, None), (2, 9, "by 7.0 GiB", None), (2, 8, None, "need 3.0 GiB more")],
)
def test_the_first_step_says_how_much_is_missing(pod, memory, disk, notice, shortage):
    one = pod(memory, disk)
    for _ in range(2):
        one.judge(NeedsRoom(4 * GIB, copies=2), [])
    assert [notice in text for text in pod.said] == [True] * bool(notice)
    assert shortage in one.shortage if shortage else one.shortage is None


@pytest.mark.parametrize(("memory", "shortage"), [(3, "needs 1.0 GiB more memory"), (6, None)])
def test_room_is_kept_for_ranks_that_load_their_shards_through_host_memory(pod, memory, shortage):
    (one := pod(memory, 9)).judge(NeedsRoom(4 * GIB, 2, restoring_bytes=4 * GIB), [])
    assert shortage in one.shortage if shortage else one.shortage is None
    assert place_of(one, 1) == "disk"


def test_a_large_file_is_freed_on_another_thread(monkeypatch):
    def note(number, close=os.close):
        close(number)
        if number == descriptor:
            closers.put(threading.current_thread())

    (file := SharedFile.in_memory()).resize(GIB)
    descriptor, closers = file.descriptor, queue.SimpleQueue()
    monkeypatch.setattr(os, "close", note)
    monkeypatch.setattr(SharedFile, "_close", vars(SharedFile)["_close"])
    SharedFile.close_in_background()
    del file
    assert closers.get(timeout=60) is not threading.current_thread()


def test_work_that_fails_does_not_keep_its_file():
    def fail():
        descriptors.append((file := SharedFile.in_memory()).descriptor)
        raise OSError(file.size)

    descriptors = []
    gc.disable()
    try:
        failed = in_background(fail)
        assert failed.exception(60)
        with pytest.raises(OSError, match="Bad file descriptor"):
            os.fstat(descriptors[0])
    finally:
        gc.enable()

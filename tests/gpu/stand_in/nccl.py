"""torch's NCCL process group, with gloo to carry the data.

- A collective returns at once, and `wait` only makes the stream wait.
- A dead peer gives no error. torch's watchdog then does what its variables say.
- An abort ends the collectives of this rank and of its peers as if they had worked, with garbage.
- In a compiled model, Inductor's static launcher keeps the GIL once the GPU has stopped.
- Connecting holds a lock that an abort needs, until all ranks are there or the timeout is over.
"""

import ctypes
import os
import queue
import sys
import tempfile
import threading
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from tests.gpu.stand_in import cuda

_NEVER = timedelta(days=1)
_STATIC_LAUNCHER = os.environ.get("TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER") != "0"
_CALLERS_OF_DDP = (
    "torch.nn.parallel",
    "torch.distributed.utils",
    "torch.autograd",
    "lockstep.script.wrappers",
)


class _Work(dist.Work):
    def __init__(self, group, outputs, results):
        super().__init__()
        self._group, self._outputs, self._results = group, outputs, results
        self.done = threading.Event()

    def wait(self, timeout=None):
        if cuda.state.tracking:
            cuda.stream.append(self)
        else:
            self.finish()
        return True

    def get_future(self):
        """For DistributedDataParallel. NCCL's is complete as soon as the work is queued."""
        self.wait()
        (future := torch.futures.Future()).set_result(self._outputs)
        return future

    def finish(self):
        while not self.done.wait(0.002):
            if self._group.has_lost_peer and cuda.state.is_compiled and _STATIC_LAUNCHER:
                ctypes.PyDLL(None).pause()
            if self._group.is_aborted_anywhere():
                # Floats keep this rank's own part, so that a step on them looks plausible.
                for output in self._outputs:
                    if not output.is_floating_point():
                        output.fill_(torch.iinfo(output.dtype).max // 3)
                return
        for output, result in zip(self._outputs, self._results, strict=True):
            output.detach().copy_(result)


class Nccl(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._store, self._folder, self._gloo, self._aborted = store, None, None, False
        self._communicator_lock, self._watchdog_lock = threading.Lock(), threading.Lock()
        self._launched = queue.SimpleQueue()
        self.has_lost_peer = False

    def getBackendName(self):
        return "nccl"

    def _set_group_name(self, name):
        self._name = name

    @property
    def group_name(self):
        return self._name

    def _connect(self):
        if self.rank() == 0:
            self._store.set("id", tempfile.mkdtemp(dir=os.environ["STAND_IN_FOLDER"]))
        self._folder = Path(self._store.get("id").decode())
        timeout = _NEVER
        if os.environ.get("TORCH_NCCL_USE_COMM_NONBLOCKING") == "1":
            timeout = timedelta(seconds=int(os.environ.get("TORCH_NCCL_NONBLOCKING_TIMEOUT", 1800)))
        store = dist.FileStore(str(self._folder / "store"), -1)
        store.set_timeout(timeout)
        with self._communicator_lock:
            self._gloo = dist.ProcessGroupGloo(store, self.rank(), self.size(), timeout)
        threading.Thread(target=self._watch, daemon=True).start()
        if self.size() > 1 and "NCCL_DEBUG_FILE" in os.environ:
            with open(os.environ["NCCL_DEBUG_FILE"], "a") as log:
                log.write("NCCL INFO Channel 00/0 : 0[0] -> 1[0] [send] via NET/Socket/0\n")

    def _watch(self):
        while launched := self._launched.get():
            try:
                launched[0].wait()
            except RuntimeError:
                break
            launched[1].set()
        if launched and not self._aborted:
            self.has_lost_peer = True
            with self._watchdog_lock:
                time.sleep(int(os.environ.get("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", 15000)) / 250)
            if os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING") != "0":
                os.abort()

    def _launch(self, inputs, outputs, start):
        if sys._getframe(2).f_globals["__name__"].startswith(_CALLERS_OF_DDP):
            cuda.adopt([*inputs, *outputs])
        if cuda.state.tracking and not all(tensor.is_cuda for tensor in (*inputs, *outputs)):
            raise RuntimeError("No backend type associated with device type cpu")
        if cuda.state.broken:
            raise dist.DistBackendError("NCCL error: unhandled cuda error")
        if self._gloo is None:
            self._connect()
        if self._aborted:
            raise dist.DistBackendError(f"NCCL communicator was aborted on rank {self.rank()}")
        cuda.run_stream()
        # Copies on the host, so that nothing is written before the stream gets there.
        with torch.utils._python_dispatch._disable_current_modes():
            results = [tensor.detach().clone() for tensor in outputs]
            sent = start(results, [tensor.detach().clone() for tensor in inputs])
        work = _Work(self, outputs, results)
        with self._watchdog_lock:
            self._launched.put((sent, work.done))
        return work

    def allreduce(self, tensors, options):
        return self._launch([], tensors, lambda out, _: self._gloo.allreduce(out, options))

    def broadcast(self, tensors, options):
        def start(results, mine):
            return self._gloo.broadcast(results or mine, options)

        is_root = options.rootRank == self.rank()  # whose tensor NCCL only reads
        return self._launch(tensors, [] if is_root else tensors, start)

    def allgather(self, outputs, inputs, options):
        def start(results, mine):
            return self._gloo.allgather([results], mine)

        return self._launch(inputs, outputs[0], start)

    def all_gather_single(self, output, input, options):
        def start(results, mine):
            return self._gloo.allgather([list(results[0].chunk(self.size()))], mine)

        return self._launch([input], [output], start)

    def reduce_scatter_single(self, output, input, options):
        """Each rank's sum ends up in its own piece of a copy of the input."""

        def start(results, mine):
            results[0] = mine[0].chunk(self.size())[self.rank()]
            return self._gloo.allreduce(mine)

        return self._launch([input], [output], start)

    _allgather_base, _reduce_scatter_base = all_gather_single, reduce_scatter_single

    def send(self, tensors, peer, tag):
        return self._launch(tensors, [], lambda _, mine: self._gloo.send(mine, peer, tag))

    def recv(self, tensors, peer, tag):
        return self._launch([], tensors, lambda out, _: self._gloo.recv(out, peer, tag))

    def barrier(self, opts):
        self.allreduce([torch.zeros(1, device="cuda")], dist.AllreduceOptions()).finish()

    def is_aborted_anywhere(self):
        return self._aborted or (self._folder / "aborted").exists()

    def abort(self):
        with self._communicator_lock:
            self._aborted = True
            self._launched.put(None)
            if self._gloo:
                (self._folder / "aborted").touch()

    def shutdown(self):
        with self._communicator_lock, self._watchdog_lock:
            pass


def install():
    dist.Backend.register_backend("nccl_stand_in", Nccl, devices=["cpu"])
    init = dist.init_process_group

    def init_process_group(backend, **options):
        init({"nccl": "nccl_stand_in"}[backend], **options)

    dist.init_process_group = init_process_group

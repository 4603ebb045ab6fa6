"""A new process fetches a large state while it builds. That may save time, and nothing else."""

import socket

import torch
from torch import nn

from lockstep import Recipe
from lockstep.collectives.route import Route
from lockstep.protocol.messages import StateOffer
from lockstep.recovery.prefetch import NOTHING, Prefetch, Prefetched, PrefetchServer
from lockstep.recovery.restore import Restorer
from lockstep.state import transfer
from lockstep.training.loop import BuiltInLoop
from tests.harness.jobs import train
from tests.harness.local import same_bits
from tests.harness.ranks import on_ranks, snapshot, state_of, take_steps
from tests.harness.waiting import wait_for

OPTIMIZER = {"name": "sgd", "lr": 0.01, "momentum": 0.9}
WEIGHT_BYTES = 4 * 1024 * 1100


def large_recipe():
    data = torch.utils.data.TensorDataset(torch.randn(64, 1024), torch.arange(64))
    return Recipe(model=nn.Linear(1024, 1100), train_data=data)


def prefetch_all(offer):
    prefetch = Prefetch()
    prefetch.start(offer)
    prefetch._running[0].join()
    return prefetch.take()


def restore_after(group, cases):
    """For each case: whether the ranks end up alike, and how many weights the source sent."""
    carry, sent, found = Route._carry_piece, [], []
    Route._carry_piece = lambda route, piece: sent.append(piece.nbytes) or carry(route, piece)
    group.signals.round.receivers = [1, 2]
    server = PrefetchServer()
    for kept, is_outdated in cases:
        state, offer = state_of(large_recipe, optimizer=OPTIMIZER), None
        if group.rank == 0:
            take_steps(state, 1, group.alone())
            offer = server.offer(state.registry.export(), group.host).to_wire()
        offer, prefetched = StateOffer.model_validate(group.gather(offer)[0]), NOTHING
        if group.rank and kept[group.rank - 1] is not None:
            prefetched = prefetch_all(offer)
            for name, tensor in prefetched.tensors.items():
                prefetched.nbytes[name] = count = int(tensor.nbytes * kept[group.rank - 1])
                tensor.view(-1).view(torch.uint8)[count:] = 0
        group.barrier()
        if group.rank == 0 and is_outdated:
            take_steps(state, 1, group.alone())
            server.offer(state.registry.export(), group.host)
        if group.rank == 0:
            prefetched = Prefetched(server.withdraw(), {}, {})
        Restorer(BuiltInLoop(state), None, "uid", print).restore(group, prefetched)
        large = transfer.large_tensors(snapshot(state))
        sums = group.gather([tensor.double().abs().sum().item() for tensor in large.values()])
        found.append((sums.count(sums[0]) == 3, round(sum(sent) / WEIGHT_BYTES, 1)))
        sent.clear()
    return found


def test_the_source_sends_what_any_receiver_lacks_of_its_present_state():
    cases = {
        ((1, 1), False): 0,
        ((1, 0.2500003), False): 1.5,  # it ends within a number
        ((1, None), False): 2,
        ((1, 1), True): 2,
    }
    found = on_ranks(3, restore_after, list(cases))[0]
    assert found == [(True, weights) for weights in cases.values()]


def test_only_the_current_token_gets_the_state():
    server, state = PrefetchServer(), {"a": torch.rand(2**21), "small": torch.ones(3)}
    assert server.offer({"a": state["a"][1:]}, "127.0.0.1") is None
    old, offer = server.offer(state, "127.0.0.1"), server.offer(state, "127.0.0.1")
    assert same_bits(prefetch_all(offer).tensors, {"a": state["a"]})
    assert not prefetch_all(old).tensors
    server.withdraw()
    assert not prefetch_all(offer).tensors


def test_a_sender_that_stops_half_way_does_not_hold_up_the_new_process():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        prefetch = Prefetch()
        prefetch.start(StateOffer(address=listener.getsockname(), token="token"))
        with listener.accept()[0] as sender:
            sender.sendall(b'{"a": [[100], "torch.uint8"]}\n' + b"\x07" * 40)
            wait_for(lambda: prefetch._received.nbytes.get("a") == 40, "those bytes")
            _, tensors, nbytes = prefetch.take()
    assert nbytes == {"a": 40} and tensors["a"][:40].eq(7).all()


RECIPE = """
import gc, os, signal, time
from pathlib import Path
import torch
from lockstep import Recipe
from lockstep.recovery import prefetch

FOLDER = Path(os.environ["FOLDER"])
agree = prefetch.on_all_receivers

def note_what_is_skipped(group, prefetched):
    if (skipped := agree(group, prefetched)) and group.rank in group.signals.round.receivers:
        (FOLDER / f"skipped-{group.rank}").write_text(str(sum(skipped.values())))
    return skipped

def build():
    prefetch.on_all_receivers = note_what_is_skipped
    model = torch.nn.Linear(1024, 1100)
    data = torch.utils.data.TensorDataset(torch.randn(64, 1024), torch.arange(64))
    if (FOLDER / "killed").exists():
        (incoming,) = (one for one in gc.get_objects() if type(one) is prefetch.Prefetch)
        while sum(incoming._received.nbytes.values()) < 2 * model.weight.nbytes:
            time.sleep(0.01)

    def on_step(context):
        with (reached := FOLDER / f"reached-{os.environ['RUN']}-{context.step}").open("a") as log:
            log.write(".")
        if (order := FOLDER / f"kill-{context.step}-{context.rank}").exists():
            while reached.read_text() != "...":  # or a survivor could need the state too
                time.sleep(0.01)
            order.rename(FOLDER / "killed")
            os.kill(os.getpid(), signal.SIGKILL)

    return Recipe(model=model, train_data=data, on_step=on_step)
"""


def test_a_job_recovers_through_a_prefetch_with_the_same_bits(start, tmp_path):
    """The new process builds until the whole state has arrived, whichever rank it replaces."""
    settings = train(recipe="r:build", steps=9, optimizer=OPTIMIZER)
    spec = {"workers": 3, "hangTimeoutSeconds": 60, "files": {"r.py": RECIPE}, "train": settings}
    expected = start(spec, env={"FOLDER": str(tmp_path), "RUN": "first"}).finish()
    (tmp_path / "kill-3-0").touch()
    (tmp_path / "kill-6-2").touch()
    run = start(spec, env={"FOLDER": str(tmp_path), "RUN": "second"}).finish()
    assert same_bits(run.weights(), expected.weights())
    assert (run.status["lastRecovery"]["way"], run.status["stepsLost"]) == ("inPlace", 0)
    skipped = {path.name: int(path.read_text()) for path in tmp_path.glob("skipped-*")}
    assert skipped == dict.fromkeys(("skipped-0", "skipped-2"), 2 * WEIGHT_BYTES)

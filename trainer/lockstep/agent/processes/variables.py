"""The environment of a worker's processes: what torchrun would set, and the way to the agent."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from lockstep.agent.ports import Rendezvous
from lockstep.protocol.rank_messages import AGENT_VARIABLE, JOB_VARIABLE, LATER_ROUND_SUFFIX
from lockstep_api.job import Assignment

_STARTUP = Path(__file__).parents[2] / "script/startup"


class Placement(NamedTuple):
    """A worker's place in a round."""

    worker: int
    workers: int
    ranks: int
    """In each worker."""

    def rank(self, local_rank: int) -> int:
        return self.worker * self.ranks + local_rank


class Variables:
    """Those of a rank stay the same for as long as the job's size does. Those of a round do not."""

    def __init__(self, job_uid: str, socket: Path) -> None:
        self._uid = job_uid
        self._socket = socket
        Path(f"{socket}{LATER_ROUND_SUFFIX}").unlink(missing_ok=True)

    def of_worker(self, place: Placement, inherited: Mapping[str, str]) -> dict[str, str]:
        """For a command that starts its own ranks, as under `Recreate`."""
        paths = filter(None, [str(_STARTUP), inherited.get("PYTHONPATH")])
        ours = {
            "PYTHONPATH": os.pathsep.join(paths),
            "NODE_RANK": place.worker,
            "PET_NODE_RANK": place.worker,
            "PET_NNODES": place.workers,
            AGENT_VARIABLE: self._way_to_agent(place, 0),
        }
        if place.ranks == 1:
            ours |= {"RANK": place.worker, "LOCAL_RANK": 0, "WORLD_SIZE": place.workers}
        # LLaMA-Factory and many shell scripts give this to torchrun.
        return {"NNODES": str(place.workers), **inherited, **_as_text(ours)}

    def of_rank(
        self, place: Placement, local_rank: int, inherited: Mapping[str, str]
    ) -> dict[str, str]:
        rank, size = place.rank(local_rank), place.workers * place.ranks
        ours = {
            "RANK": rank,
            "LOCAL_RANK": local_rank,
            "WORLD_SIZE": size,
            "LOCAL_WORLD_SIZE": place.ranks,
            "GROUP_RANK": place.worker,
            "GROUP_WORLD_SIZE": place.workers,
            "ROLE_NAME": "default",
            "ROLE_RANK": rank,
            "ROLE_WORLD_SIZE": size,
            # Lightning knows by this that its processes have been started for it.
            "TORCHELASTIC_RUN_ID": self._uid,
            "TORCHELASTIC_USE_AGENT_STORE": False,
        }
        return self.of_worker(place, inherited) | _as_text(ours)

    def of_recipe(self, place: Placement, local_rank: int, job: Assignment) -> dict[str, str]:
        ours = {
            "RANK": place.rank(local_rank),
            "LOCAL_RANK": local_rank,
            "WORLD_SIZE": place.workers * place.ranks,
            "LOCAL_WORLD_SIZE": place.ranks,
            AGENT_VARIABLE: self._way_to_agent(place, 0),
            JOB_VARIABLE: job.to_json(),
        }
        return _as_text(ours)

    def of_round(self, place: Placement, rendezvous: Rendezvous) -> dict[str, str]:
        round, host, port, origin, auto_resume = rendezvous
        ours = {
            "MASTER_ADDR": host,
            "MASTER_PORT": port,
            "PET_MASTER_ADDR": host,
            "PET_MASTER_PORT": port,
            "TORCHELASTIC_RESTART_COUNT": round - 1,
            "LOCKSTEP_ATTEMPT": round - 1,
            AGENT_VARIABLE: self._way_to_agent(place, round, origin=origin, autoResume=auto_resume),
        }
        if os.environ.get("PET_RDZV_ENDPOINT", "").endswith(f":{os.environ.get('MASTER_PORT')}"):
            ours["PET_RDZV_ENDPOINT"] = f"{f'[{host}]' if ':' in host else host}:{port}"
        return _as_text(ours)

    def pass_on(self, first_round: int, of_round: dict[str, str]) -> None:
        """To the Python processes of a command that still has the variables of `first_round`."""
        draft = self._socket.with_name("lockstep-round")
        draft.write_text(json.dumps({"round": first_round, "variables": of_round}))
        draft.replace(f"{self._socket}{LATER_ROUND_SUFFIX}")

    def _way_to_agent(self, place: Placement, round: int, **more: object) -> str:
        way = {"socket": str(self._socket), "workers": place.workers, "ranks": place.ranks}
        return json.dumps(way | {"round": round} | more)


def _as_text(variables: dict[str, object]) -> dict[str, str]:
    return {name: str(value) for name, value in variables.items()}

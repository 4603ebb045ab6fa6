"""The way in. What a call needs is imported when it is made, so that importing this is quick."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from lockstep_client.job import Job, Run

if TYPE_CHECKING:
    from lockstep_client.request import Request

Say = Callable[[str], None]


def say_on_stderr(text: str) -> None:
    from lockstep_api.text import printable

    print(printable(text), file=sys.stderr, flush=True)


class Backend(Protocol):
    """Where jobs run."""

    def submit(self, request: Request, resume: str | None) -> Job: ...
    def job(self, name: str) -> Job: ...
    def jobs(self) -> Sequence[Job]: ...


class Client:
    """For one namespace of a cluster, or with `local` for this machine.

    The cluster is found as kubectl finds it, or else it is the one that this process runs in.
    `say` gets notices and warnings. A local job ends when this process does.
    """

    def __init__(
        self,
        namespace: str | None = None,
        *,
        context: str | None = None,
        kubeconfig: str | os.PathLike[str] | None = None,
        local: bool = False,
        say: Say = say_on_stderr,
    ) -> None:
        self._say = say
        self._backend: Backend
        if local:
            from lockstep_client.local import LocalJobs

            self._backend = LocalJobs(say)
        else:
            from lockstep_client.cluster_jobs import ClusterJobs

            file = os.fspath(kubeconfig) if kubeconfig else None
            self._backend = ClusterJobs(namespace, context, file, say)

    def submit(
        self,
        target: str | os.PathLike[str] | Sequence[str] | Mapping[str, Any] | None = None,
        *,
        args: Sequence[object] = (),
        module: str | None = None,
        name: str | None = None,
        workers: int | None = None,
        gpus: int | None = None,
        image: str | None = None,
        env: Mapping[str, object] | None = None,
        secrets: Sequence[str] = (),
        mounts: Sequence[str] = (),
        storage: str | os.PathLike[str] | None = None,
        settings: Mapping[str, Any] | None = None,
        files: str | os.PathLike[str] | None = None,
        include: Sequence[str] = (),
        resume: str | None = None,
    ) -> Job:
        """Starts a job, and returns at once. The options are those of `lockstep submit`.

        `target` is the path of a script or a manifest, a command as a list, or a TrainingJob as a
        dict. `settings` changes any field, as in `{"spec.backoffLimit": 5}`.
        """
        from lockstep_client.request import Request, as_list, as_pairs, as_setting

        arguments = as_list("args", args)
        path = os.fspath(target) if isinstance(target, str | os.PathLike) else None
        if isinstance(target, Sequence) and path is None:
            arguments = [*map(str, target), *arguments]
        request = Request(
            path=path,
            document=dict(target) if isinstance(target, Mapping) else None,
            module=module,
            arguments=arguments,
            name=name,
            workers=workers,
            gpus=gpus,
            image=image,
            env={key: str(value) for key, value in as_pairs("env", env)},
            secrets=as_list("secrets", secrets),
            mounts=as_list("mounts", mounts),
            storage=None if storage is None else os.fspath(storage),
            settings=[as_setting(*pair) for pair in as_pairs("settings", settings)],
            files=Path(files) if files else None,
            include=as_list("include", include),
        )
        return self._backend.submit(request, resume)

    def job(self, name: str) -> Job:
        return self._backend.job(name)

    def jobs(self) -> list[Job]:
        return list(self._backend.jobs())

    def run(self, location: str | os.PathLike[str]) -> Run:
        """The run in a folder or at a URL, whose job may be gone."""
        from lockstep_client.stored_run import StoredRun

        return StoredRun(os.fspath(location), self._say)

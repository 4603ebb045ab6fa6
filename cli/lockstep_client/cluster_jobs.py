"""Finds and creates the jobs of one namespace."""

import copy
import dataclasses
import re
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path

from lockstep_api.spec import Spec
from lockstep_client import claims, continuation, download, secrets, shorthands
from lockstep_client.cluster import Cluster, Object
from lockstep_client.cluster_job import ClusterJob
from lockstep_client.errors import LockstepError, UsageError
from lockstep_client.files import Project
from lockstep_client.manifest import Manifest, check_objects
from lockstep_client.request import Request, as_setting
from lockstep_client.submission import Submission


class ClusterJobs:
    """It reads the kubeconfig only once a call needs the cluster."""

    def __init__(
        self,
        namespace: str | None,
        context: str | None,
        kubeconfig: str | None,
        say: Callable[[str], None],
    ) -> None:
        self._namespace = namespace
        self._context = context
        self._kubeconfig = kubeconfig
        self._say = say
        self._clusters: dict[str | None, Cluster] = {}

    def cluster(self, manifest: Manifest | None = None) -> Cluster:
        """In the manifest's namespace, if that names one and none was chosen."""
        wanted = self._namespace or (manifest and manifest.document["metadata"].get("namespace"))
        if wanted not in self._clusters:
            self._clusters[wanted] = Cluster(wanted, self._context, self._kubeconfig)
        return self._clusters[wanted]

    def job(self, name: str) -> ClusterJob:
        return ClusterJob(cluster := self.cluster(), cluster.job(name), self._say)

    def jobs(self) -> list[ClusterJob]:
        return [ClusterJob(self.cluster(), job, self._say) for job in self.cluster().jobs()]

    def download_claim(
        self, location: str, target: Path, image: str | None, *, only: Sequence[str], force: bool
    ) -> list[Path]:
        """The `status.runFolder` of a job that is gone. `image` is for the pod that reads it."""
        if location.startswith("pod://"):
            raise UsageError(f"{location} goes with its job: name that job instead")
        if not (image and re.fullmatch(r"pvc://[a-z0-9][-a-z0-9.]*/.+", location)):
            raise UsageError("to read a claim with no job, give pvc://CLAIM/FOLDER and an --image")

        def fetch(aside: Path, names: list[str]) -> None:
            with claims.reader_pod(self.cluster(), location, image, None, None) as pod:
                claims.copy_out(self.cluster(), pod, names, aside)

        return download.into(target, location, fetch, only, force, self._say)

    def submit(
        self, request: Request, resume: str | None = None, *, is_dry_run: bool = False
    ) -> ClusterJob:
        if resume:
            return self._continue(self.job(resume), request, is_dry_run=is_dry_run)
        return self.create(*self.load(request), is_dry_run=is_dry_run)

    def load(
        self, request: Request, inherited: Object | None = None
    ) -> tuple[Manifest, Project | None]:
        manifest, project = request.load(brings_project=True, inherited=inherited)
        if names := shorthands.whole_secrets(request.secrets):
            secrets.require(self.cluster(manifest), names)
        return manifest, project

    def create(
        self, manifest: Manifest, project: Project | None, *, is_dry_run: bool = False
    ) -> ClusterJob:
        _check_namespace(manifest, cluster := self.cluster(manifest))
        job = Submission(cluster, manifest, self._say, is_dry_run=is_dry_run).send(project)
        if project:
            self._say(f"{'would send' if is_dry_run else 'sent'} {project.contents()}")
        if manifest.others:
            self._say("only the job is sent: kubectl apply the rest of its file")
        return ClusterJob(cluster, job, self._say)

    def _continue(self, old: ClusterJob, request: Request, *, is_dry_run: bool) -> ClusterJob:
        """Most of a spec cannot be changed, so a new job takes the old one's name and folder."""
        cluster, status, spec = old.cluster, old.status(), old.document["spec"]
        if request.storage:
            raise UsageError("--resume goes on in that job's own storage: remove --storage")
        request = dataclasses.replace(request, name=request.name or old.name)
        manifest, project = self.load(request, continuation.inherited(spec))
        _check_namespace(manifest, cluster)
        manifest = _in_folder_of(old, manifest)
        continuation.check(old.name, Spec.model_validate(spec), status, manifest.job.spec)
        trial = manifest._replace(document=copy.deepcopy(manifest.document))
        if request.name == old.name:
            trial.document["metadata"] |= {"name": None, "generateName": "resumed-"}
        checked = Submission(cluster, trial, lambda _: None, is_dry_run=True).send(project)
        if is_dry_run:
            return ClusterJob(cluster, checked | {"metadata": {"name": request.name}}, self._say)

        self._stop(old)
        passed_on = secrets.owned_by(cluster, old.document, manifest.document["spec"])
        secrets.set_owner(cluster, passed_on, None)
        old.delete()
        try:
            new = self.create(manifest, project)
        except BaseException:
            storage = as_setting("spec.storage", manifest.document["spec"]["storage"])
            kept = "".join(f" and Secret {name}" for name in passed_on)
            self._say(
                f"{old.name} is gone, and has left its run{kept}: to go on, submit with --set"
                f" {shlex.quote(storage)}"
            )
            raise
        secrets.set_owner(cluster, passed_on, new.document)
        return new

    def _stop(self, old: ClusterJob) -> None:
        if (before := old.status()).finished:
            return
        self._say(f"stopping {old.name} between two steps")
        if (stopped := old.suspend()).steps_lost > before.steps_lost and not stopped.finished:
            raise LockstepError(
                f"{old.name} is suspended, and not replaced: {stopped.message}. To go on from its"
                " last checkpoint, run this again"
            )


def _check_namespace(manifest: Manifest, cluster: Cluster) -> None:
    named = manifest.document["metadata"].get("namespace")
    if named and named != cluster.namespace:
        raise UsageError(
            f"the manifest is for namespace {named}, not {cluster.namespace}:"
            f" give -n {named}, or add --set metadata.namespace="
        )


def _in_folder_of(old: ClusterJob, manifest: Manifest) -> Manifest:
    status, document = old.status(), manifest.document
    default = status.bookkeeping.default_storage
    storage = old.document["spec"].get("storage") or (default and default.storage.to_wire())
    if not storage:
        raise UsageError(
            f"--resume {old.name}: that job has no storage, and so no checkpoint to go on from:"
            " submit a job with --storage to be able to continue it"
        )
    if folder := status.run_folder:
        root = storage["url"].rstrip("/") if "url" in storage else f"pvc://{storage['claimName']}"
        storage = storage | {"path": folder.removeprefix(f"{root}/")}
    document["spec"]["storage"] = storage
    if default and default.secret_name:
        shorthands.add_secrets(document["spec"], [default.secret_name])
    return check_objects([document], old.name, [])._replace(others=manifest.others)

"""What is mounted in a worker, and where its results go."""

from lockstep_api import caches
from lockstep_api.job import Job
from lockstep_operator.kube import names
from lockstep_operator.kube.merge import merge
from lockstep_operator.kube.names import Object

RUN_DIR = "/lockstep/run"
WORK_DIR = "/lockstep/work"
AGENT_DIR = "/lockstep/agent"
PACKAGES_DIR = "/lockstep/packages"
SPILL_DIR = "/lockstep/spill"
SETUP_FILE = "/lockstep/setup/setup.json"
JOB_FILE = "/lockstep/job/job.json"
ROSTER_FILE = "/lockstep/roster/roster"
RESULTS_PATH = "run"
"""The run's folder in a results pod's volume."""


def _run_path(job: Job) -> str:
    own = f"{job.name}-{job.uid[:8]}"
    if job.spec.storage:
        return job.spec.storage.path or own
    # The chart's bucket serves all namespaces, and a policy can give each its own prefix.
    return f"{job.namespace}/{own}"


def run_folder(job: Job) -> str | None:
    """For people. A worker sees a claim's folder as RUN_DIR."""
    if (storage := job.storage) is None:
        return None
    root = storage.url.rstrip("/") if storage.url else f"pvc://{storage.claim_name}"
    return f"{root}/{_run_path(job)}"


def results_location(pod: Object) -> str:
    """For `status.runFolder`: where that results pod keeps the files."""
    if claim := pod["spec"]["volumes"][0].get("persistentVolumeClaim"):
        return f"pvc://{claim['claimName']}/{RESULTS_PATH}"
    return f"pod://{pod['metadata']['name']}"


def lasting_mounts(pod_spec: Object, container: Object) -> list[str]:
    """Where it has volumes that do not go with the pod, or that it cannot have written."""
    scratch = {one["name"] for one in pod_spec["volumes"] if {"emptyDir", "ephemeral"} & set(one)}
    mounts = container.get("volumeMounts") or ()
    return [mount["mountPath"].rstrip("/") for mount in mounts if mount["name"] not in scratch]


def file_keys(job: Job) -> dict[str, str]:
    """A ConfigMap's keys cannot hold slashes."""
    return {path: f"file-{number}" for number, path in enumerate(sorted(job.spec.files))}


def protect_read_only_claims(pod_spec: Object, job: Job) -> None:
    """The kubelet gives every file of a volume to `fsGroup`, unless the volume is read-only."""
    containers = [*pod_spec["containers"], *(pod_spec.get("initContainers") or ())]
    mounts = [mount for container in containers for mount in container.get("volumeMounts") or ()]
    volumes = []
    for volume in pod_spec["volumes"]:
        modes = {bool(one.get("readOnly")) for one in mounts if one["name"] == volume["name"]}
        if "persistentVolumeClaim" in volume and modes == {True}:
            volume = merge(volume, {"persistentVolumeClaim": {"readOnly": True}})
        elif "persistentVolumeClaim" in volume and True in modes:
            # It holds a data set too. Only the job itself may ask for a change of its owner.
            own = ((job.spec.template or {}).get("spec") or {}).get("securityContext") or {}
            context = pod_spec.get("securityContext", {})
            if "fsGroup" in context and "fsGroup" not in own:
                groups = [*context.get("supplementalGroups", ()), context["fsGroup"]]
                change = {"fsGroup": None, "supplementalGroups": groups}
                pod_spec["securityContext"] = merge(context, change)
        volumes.append(volume)
    pod_spec["volumes"] = volumes


class Volumes:
    def __init__(self, job: Job) -> None:
        self.volumes: list[Object] = []
        self._mounts: dict[str, Object] = {}
        self._claims: dict[str, str] = {}
        spec, config_map = job.spec, names.name_for(job)
        self._mount(self._volume("shm", emptyDir={"medium": "Memory"}), "/dev/shm")
        if job.storage and job.storage.claim_name:
            self._mount(self._claim(job.storage.claim_name), RUN_DIR, subPath=_run_path(job))
            cache = str(caches.ON_STORAGE)
            self._mount(
                self._claim(job.storage.claim_name), cache, subPath=caches.FOLDER_ON_STORAGE
            )
        elif not job.storage:
            self._mount(self._volume("run", emptyDir={}), RUN_DIR)
        if spec.has_agent:
            self._add_agent_files(config_map)
            self._mount(self._volume("spill", emptyDir={}), SPILL_DIR)
        if spec.copies_agent:
            self._mount(self._volume("agent", emptyDir={}), AGENT_DIR, readOnly=True)
        if spec.files or spec.code:
            self._mount(self._volume("work", emptyDir={}), WORK_DIR)
        if spec.files:
            self._add_files(job, config_map)
        if spec.needs_setup:
            self._add_entry("setup", config_map, SETUP_FILE)
        if spec.requirements:
            self._mount(self._volume("packages", emptyDir={}), PACKAGES_DIR)
        for mount in spec.mounts:
            options = mount.model_dump(include={"sub_path", "read_only"}, exclude_defaults=True)
            self._mount(self._claim(mount.claim_name), mount.mount_path.rstrip("/"), **options)

    @property
    def mounts(self) -> list[Object]:
        return list(self._mounts.values())

    def _add_entry(self, volume: str, config_map: str, path: str) -> None:
        folder, _, key = path.rpartition("/")
        source = {"name": config_map, "items": [{"key": key, "path": key}]}
        self._mount(self._volume(volume, configMap=source), folder)

    def _add_agent_files(self, config_map: str) -> None:
        self._add_entry("job", config_map, JOB_FILE)
        field = {"fieldPath": f"metadata.annotations['{names.ROSTER}']"}
        roster = self._volume(
            "roster", downwardAPI={"items": [{"path": "roster", "fieldRef": field}]}
        )
        self._mount(roster, ROSTER_FILE.rpartition("/")[0])

    def _add_files(self, job: Job, config_map: str) -> None:
        """One by one into an empty folder, so that the working directory stays writable."""
        items = [{"key": key, "path": path} for path, key in file_keys(job).items()]
        source = {"name": config_map, "items": items, "defaultMode": 0o755}
        files = self._volume("files", configMap=source)
        for entry in sorted({path.partition("/")[0] for path in job.spec.files}):
            self._mount(files, f"{WORK_DIR}/{entry}", subPath=entry)

    def _claim(self, claim: str) -> str:
        """One volume for each: some drivers hang on a claim that a pod lists twice."""
        if claim not in self._claims:
            name = f"claim-{len(self._claims)}"
            self._claims[claim] = self._volume(name, persistentVolumeClaim={"claimName": claim})
        return self._claims[claim]

    def _volume(self, name: str, **source: object) -> str:
        self.volumes.append({"name": f"lockstep-{name}", **source})
        return f"lockstep-{name}"

    def _mount(self, volume: str, path: str, **options: object) -> None:
        self._mounts[path] = {"name": volume, "mountPath": path, **options}

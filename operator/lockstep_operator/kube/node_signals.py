"""Reads the ways in which a cluster says that a node is faulty. The chart's values list them."""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase

from pydantic import Field

from lockstep_api.base import Record
from lockstep_api.text import head
from lockstep_operator.kube.names import Object

# As the kernel writes it, and as NVSentinel does.
_XID = re.compile(r"(?i)(?:\bxid\W{0,3}(?:PCI:[^)]*\):\s*)?|ErrorCode:\s*)(\d{1,4})\b")


class Signals(Record):
    """Names of conditions and values of labels may hold `*`."""

    conditions: dict[str, str] = Field(
        default={
            "Gpu*Watch": "True",
            "SysLogsXIDError": "True",
            "SysLogsSXIDError": "True",
            "SysLogsGPUFallenOff": "True",
            "AcceleratedHardwareReady": "False",
            "NetworkingReady": "False",
            "XIDErrors": "True",
            "GPUMissing": "True",
            "NVLinkStatusInactive": "True",
            "IBLinkFlapping": "True",
            "VMEventScheduled": "True",
        }
    )
    labels: dict[str, str] = Field(
        default={
            "sagemaker.amazonaws.com/node-health-status": "Unschedulable*",
            "autopilot.ibm.com/gpuhealth": "EVICT",
        }
    )
    taints: list[str] = Field(default=["cloud.google.com/impending-node-termination"])
    cordon_annotations: list[str] = Field(default=["quarantineHealthEvent"])
    device_taints: list[str] = Field(default=["gpu.nvidia.com/xid", "gpu.nvidia.com/gpu-lost"])
    ignored_xids: list[int] = Field(default=[13, 31, 43, 45, 68, 109])

    def on_node(self, node: Object) -> Iterator[str]:
        """Each signal that it shows, in words."""
        metadata, spec = node["metadata"], node.get("spec", {})
        for condition in node.get("status", {}).get("conditions") or ():
            kind, status = condition["type"], condition["status"]
            patterns = (name for name, bad in self.conditions.items() if bad == status)
            words = condition.get("message") or condition.get("reason") or ""
            if any(fnmatchcase(kind, one) for one in patterns) and not self._is_the_programs(words):
                yield f"its condition {kind} is {status}" + f": {head(words, 400)}" * bool(words)
        for key, value in (metadata.get("labels") or {}).items():
            if key in self.labels and fnmatchcase(value, self.labels[key]):
                yield f"its label {key} is {value}"
        for taint in spec.get("taints") or ():
            if taint["key"] in self.taints:
                yield f"it has the taint {taint['key']}"
        for key in self.cordon_annotations if spec.get("unschedulable") else ():
            if key in (metadata.get("annotations") or {}):
                yield f"it is cordoned, with the annotation {key}"

    def on_devices(self, resource_slice: Object) -> Iterator[str]:
        """A taint with the effect None is only for information."""
        for device in resource_slice["spec"].get("devices") or ():
            for taint in device.get("taints") or ():
                key, value = taint["key"], taint.get("value", "")
                is_idle = taint["effect"] == "None" or self._is_the_programs(f"{key} {value}")
                if key in self.device_taints and not is_idle:
                    yield f"its device {device['name']} has the taint {key}={value}".rstrip("=")

    def _is_the_programs(self, words: str) -> bool:
        xids = set(map(int, _XID.findall(words)))
        return bool(xids) and xids <= set(self.ignored_xids)

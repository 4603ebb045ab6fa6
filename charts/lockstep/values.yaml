operator:
  # A whole image reference, built from the Dockerfile's `operator` target.
  image: lockstep-operator:0.2.0
  # One replica acts; the others wait for its Lease.
  replicas: 2
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 512Mi}
  nodeSelector: {}
  tolerations: []

trainer:
  # For jobs that name no image. A job keeps the one that it started with.
  image: lockstep-trainer:0.2.0
  gpuResource: nvidia.com/gpu
  # Give each job a NetworkPolicy that admits only its own pods, and to the metrics port the
  # operator and monitoring.scrapers.
  networkPolicy: true
  # For every worker. A job's own template overrides them.
  tolerations: []
  nodeSelector: {}
  # For a job that names neither CPUs nor memory, which would be the first to be evicted. Not under
  # Kueue, nor in a namespace with a LimitRange. null: none.
  defaultRequests: {cpu: 100m, memory: 512Mi}
  # The group that owns mounted volumes. null: 65532, for the default image with a storage claim.
  fsGroup: null

# For jobs that set no spec.storage.
results:
  # Their storage: a url such as s3://bucket/prefix, or the claimName of a ReadWriteMany claim that
  # each namespace has. secretName names a Secret there whose keys become the workers' variables.
  storage: {}
  # Without that, each job gets a small pod that keeps this much until the job is deleted.
  size: 20Gi
  # For that pod's claim. Empty: the default class, or the node's disk if the cluster has none.
  storageClassName: ""

# How the cluster says that a node is faulty. Workers then leave it, between two steps. Setting a
# key of a map to null removes it. With `namespaces`, the operator has no right to read nodes.
faultyNodes:
  # Each with the status that is bad. A name may hold *.
  conditions:
    # NVSentinel
    Gpu*Watch: "True"
    SysLogsXIDError: "True"
    SysLogsSXIDError: "True"
    SysLogsGPUFallenOff: "True"
    # EKS
    AcceleratedHardwareReady: "False"
    NetworkingReady: "False"
    # AKS
    XIDErrors: "True"
    GPUMissing: "True"
    NVLinkStatusInactive: "True"
    IBLinkFlapping: "True"
    VMEventScheduled: "True"
  # Each with the value that is bad, which may hold *.
  labels:
    sagemaker.amazonaws.com/node-health-status: Unschedulable*
    autopilot.ibm.com/gpuhealth: EVICT
  taints: [cloud.google.com/impending-node-termination]
  # A cordon counts only with one of these annotations.
  cordonAnnotations: [quarantineHealthEvent]
  # On a device in one of the node's ResourceSlices.
  deviceTaints: [gpu.nvidia.com/xid, gpu.nvidia.com/gpu-lost]
  # A program causes these, so a signal that names no other Xid is ignored.
  ignoredXids: [13, 31, 43, 45, 68, 109]

monitoring:
  # Who may reach the workers' metrics port, as peers of a NetworkPolicy.
  scrapers:
    - namespaceSelector: {}
      podSelector:
        matchExpressions:
          - key: app.kubernetes.io/name
            operator: In
            values: [prometheus, prometheus-agent]
  # A PodMonitor, a ServiceMonitor and a PrometheusRule. auto: if the cluster has their CRDs.
  prometheusOperator: auto
  # Labels by which Prometheus selects those. Empty: what the cluster's Prometheus asks for, or
  # where Helm cannot look that up, release: kube-prometheus-stack.
  labels: {}
  interval: 15s
  alerts:
    enabled: true
    # Names of alerts to leave out.
    disabled: []
    # Where you publish docs/runbook.md. Each alert links to its section.
    runbookURL: docs/runbook.md
  dashboards:
    # As ConfigMaps, for Grafana's sidecar.
    enabled: true
    labels: {grafana_dashboard: "1"}
    annotations: {}
    # Empty: the release's.
    namespace: ""

# Names of Secrets, for the operator and for workers. They must exist in each job's namespace too.
imagePullSecrets: []

# Watch only these namespaces, with Roles in place of a ClusterRole. Empty: the whole cluster.
namespaces: []

# The CRD and the roles that extend `view` and `edit`. Only one release in a cluster can own them.
installCRD: true

# A step of an Argo Workflow that trains, waits for the end, and passes the run's folder on.
apiVersion: v1
kind: ServiceAccount
metadata: {name: train}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: train}
rules:
  - {apiGroups: [lockstep.dev], resources: [trainingjobs], verbs: [create, get, watch]}
  - {apiGroups: [argoproj.io], resources: [workflowtaskresults], verbs: [create, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: train}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: train}
subjects: [{kind: ServiceAccount, name: train}]
---
apiVersion: argoproj.io/v1alpha1
kind: Workflow
metadata: {name: train}
spec:
  entrypoint: train
  serviceAccountName: train
  templates:
    - name: train
      resource:
        action: create
        successCondition: status.state == Succeeded
        failureCondition: status.state == Failed
        manifest: |
          apiVersion: lockstep.dev/v1
          kind: TrainingJob
          metadata: {generateName: digits-}
          spec:
            train:
              recipe: classifier
              params: {model: mlp, data: digits}
              epochs: 3
              batchSize: 64
              optimizer: {name: sgd, lr: 0.05, momentum: 0.9}
      outputs:
        parameters:
          - {name: job, valueFrom: {jsonPath: "{.metadata.name}"}}
          - {name: run-folder, valueFrom: {jsonPath: "{.status.runFolder}"}}
          - {name: accuracy, valueFrom: {jsonPath: "{.status.progress.validationAccuracy}"}}

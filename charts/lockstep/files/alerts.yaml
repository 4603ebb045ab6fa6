# A Prometheus rule file. The chart adds each alert's runbook_url.
groups:
  - name: lockstep
    rules:
      - alert: LockstepJobStalled
        expr: |
          max by (namespace, training_job) (lockstep_job_state{state=~"Running|Recovering"})
          and max by (namespace, training_job) (changes(lockstep_job_step[5m])) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A training job is making no steps.
          description: "{{ $labels.namespace }}/{{ $labels.training_job }} has finished no step for 15 minutes."
      - alert: LockstepLossNotFinite
        expr: |
          count by (namespace, training_job) (lockstep_train_loss unless abs(lockstep_train_loss) < Inf)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A training job has diverged.
          description: "The loss of {{ $labels.namespace }}/{{ $labels.training_job }} is NaN or infinite."
      - alert: LockstepJobFailingRepeatedly
        # Not increase(), whose extrapolation would turn two failures into three.
        expr: |
          max by (namespace, training_job) (lockstep_job_failures_total)
          - min by (namespace, training_job) (min_over_time(lockstep_job_failures_total[30m])) >= 3
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: A training job keeps failing.
          description: "{{ $labels.namespace }}/{{ $labels.training_job }} failed {{ $value }} times in 30 minutes."
      - alert: LockstepJobPending
        expr: max by (namespace, training_job) (lockstep_job_state{state="Pending"})
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: A training job is not starting.
          description: "{{ $labels.namespace }}/{{ $labels.training_job }} has been pending for 30 minutes."
      - alert: LockstepStraggler
        expr: max by (namespace, training_job, rank) (avg_over_time(lockstep_straggler[5m])) > 0.8
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One rank holds up a training job.
          description: "Rank {{ $labels.rank }} of {{ $labels.namespace }}/{{ $labels.training_job }} takes over twice as long as the others."
      - alert: LockstepCheckpointOld
        expr: |
          max by (namespace, training_job) (lockstep_checkpoint_age_seconds) > 3600
          or max by (namespace, training_job) (lockstep_storage_error) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A training job has no recent checkpoint.
          description: "{{ $labels.namespace }}/{{ $labels.training_job }} has not saved for over an hour, or cannot save."
      - alert: LockstepStepsLost
        expr: |
          max by (namespace, training_job) (lockstep_job_steps_lost_total)
          - min by (namespace, training_job) (min_over_time(lockstep_job_steps_lost_total[30m])) > 0
        for: 1m
        labels: {severity: info}
        annotations:
          summary: A training job had to repeat finished steps.
          description: "{{ $labels.namespace }}/{{ $labels.training_job }} lost {{ $value }} steps in the last 30 minutes."
      - alert: LockstepReplicaMismatch
        # Not increase(), since a new pod's counter jumps from 0 to the job's total.
        expr: |
          max by (namespace, training_job) (lockstep_replica_mismatches_total) > 0
          unless max by (namespace, training_job) (lockstep_replica_mismatches_total)
          == max by (namespace, training_job) (max_over_time(lockstep_replica_mismatches_total[1h] offset 30m))
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: One rank's weights differed from the others', which points to faulty hardware.
          description: "{{ $labels.namespace }}/{{ $labels.training_job }} went back to a checked state in the last 30 minutes."
      - alert: LockstepFaultyNode
        # Long enough for a job to clear the node's name. The cluster alerts on its own reports.
        expr: max by (faulty_node, reason) (lockstep_node_faults{reason!="ReportedFaulty"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Training jobs have found a node faulty.
          description: "In the last hour {{ $value }} job(s) began to avoid node {{ $labels.faulty_node }} ({{ $labels.reason }})."
      - alert: LockstepStateOnOneNode
        # A job that has always run on one node is as its owner made it.
        expr: |
          max by (namespace, training_job) (lockstep_survives_node_loss) == 0
          and max by (namespace, training_job) (max_over_time(lockstep_survives_node_loss[1d])) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A training job would no longer survive the loss of a node.
          description: "Part of the state of {{ $labels.namespace }}/{{ $labels.training_job }} has been on a single node for 15 minutes."
      - alert: LockstepNoWarmSpare
        expr: max by (namespace, training_job) (lockstep_spares) == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: A training job asks for spares, and has none ready.
          description: "{{ $labels.namespace }}/{{ $labels.training_job }} has had no warm spare for 30 minutes."
      - alert: LockstepOperatorDown
        expr: absent(lockstep_operator_leader == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No Lockstep operator is acting.
          description: Running jobs train on, but no job starts and no lost pod is replaced.

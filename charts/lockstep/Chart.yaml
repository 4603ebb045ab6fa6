apiVersion: v2
name: lockstep
description: PyTorch data-parallel training that loses no step and says what is going on
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.29.0-0"

"""The settings under which torch leaves a rank alive after it has lost a peer on NCCL."""

SURVIVAL = {
    # With these on, torch aborts by itself, or answers the loss of one rank by killing the others.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_BLOCKING_WAIT": "0",
    "TORCH_NCCL_DESYNC_DEBUG": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_PROPAGATE_ERROR": "0",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    # After an error the watchdog would sleep for 60 s, holding a lock that each collective needs.
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "0",
}

# Inductor's own launcher keeps the GIL while it waits for room in the GPU's queue. Behind a dead
# collective that is for ever, and no other thread could hand the state over.
RELEASED_GIL = {"TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER": "0"}

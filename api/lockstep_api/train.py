"""`spec.train`: the settings of Lockstep's own training loop."""

import re
from typing import Annotated, Any, Literal

from pydantic import Field

from lockstep_api.base import Input, Rule, at_most_one, exactly_one, only_for

MAX_COUNT = 2**31 - 1
Count = Annotated[int, Field(ge=1, le=MAX_COUNT)]
Whole = Annotated[int, Field(ge=0, le=MAX_COUNT)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Ratio = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]
Text = Annotated[str, Field(min_length=1, max_length=1024)]

_ADAPTIVE = ("adam", "adamw", "lamb")
_SPEAKS_FOR_ITSELF = "(?i)loss|accuracy"


class Optimizer(Input):
    name: Literal["sgd", "adam", "adamw", "lamb"]
    """The algorithm."""
    lr: Positive
    """The peak learning rate."""
    weight_decay: NonNegative | None = None
    """Default: 0 for sgd and adam, 0.01 for adamw and lamb."""
    momentum: Decay | None = None
    """For sgd. Default: 0."""
    nesterov: bool | None = None
    """For sgd with momentum."""
    betas: Annotated[list[Decay], Field(min_length=2, max_length=2)] | None = None
    """For adam, adamw and lamb. Default: [0.9, 0.999]."""
    eps: Positive | None = None
    """For adam and adamw (default 1e-8) and lamb (default 1e-6)."""
    always_adapt: bool | None = None
    """For lamb: apply the trust ratio to tensors without weight decay too."""
    bias_lr_multiplier: NonNegative = 1
    """Scales the learning rate of parameters whose names end in "bias"."""
    bias_decay_multiplier: NonNegative = 1
    """Scales the weight decay of parameters whose names end in "bias"."""

    rules = (
        only_for("momentum", "sgd"),
        only_for("nesterov", "sgd"),
        only_for("betas", *_ADAPTIVE),
        only_for("eps", *_ADAPTIVE),
        only_for("alwaysAdapt", "lamb"),
        Rule(
            "nesterov needs a momentum above 0",
            "!has(self.nesterov) || !self.nesterov || has(self.momentum) && self.momentum > 0.0",
            lambda self: not self.nesterov or self.momentum,
        ),
    )


class Schedule(Input):
    name: Literal["constant", "linear", "cosine", "multistep"] = "constant"
    """What the learning rate does after warm-up."""
    warmup_steps: Whole | None = None
    """Steps over which the rate climbs to its peak. Default: 0."""
    warmup_epochs: NonNegative | None = None
    """The same, in epochs."""
    start_ratio: Ratio | None = None
    """The share of the peak at which warm-up starts. Default: 1 / its length in steps."""
    total_steps: Count | None = None
    """The step at which linear and cosine reach their end. Default: the job's last."""
    final_ratio: Ratio | None = None
    """The share of the peak at which linear and cosine end. Default: 0."""
    milestone_epochs: Annotated[list[Count], Field(min_length=1, max_length=64)] | None = None
    """For multistep: the rate drops once this many epochs are complete."""
    milestone_steps: Annotated[list[Count], Field(min_length=1, max_length=64)] | None = None
    """For multistep: the rate drops at these steps, counted from 1."""
    gamma: Positive | None = None
    """For multistep: the factor of each drop. Default: 0.1."""

    rules = (
        at_most_one("warmupSteps", "warmupEpochs"),
        at_most_one("milestoneEpochs", "milestoneSteps"),
        only_for("finalRatio", "linear", "cosine"),
        only_for("milestoneEpochs", "multistep"),
        only_for("milestoneSteps", "multistep"),
        only_for("gamma", "multistep"),
        Rule(
            "startRatio needs warmupSteps or warmupEpochs",
            "!has(self.startRatio) || has(self.warmupSteps) || has(self.warmupEpochs)",
            lambda self: (
                self.start_ratio is None or {self.warmup_steps, self.warmup_epochs} != {None}
            ),
        ),
        Rule(
            "multistep needs milestoneEpochs or milestoneSteps",
            "self.name != 'multistep' || has(self.milestoneEpochs) || has(self.milestoneSteps)",
            lambda self: self.name != "multistep" or self.milestone_epochs or self.milestone_steps,
        ),
    )


class Strategy(Input):
    name: Literal["ddp", "fsdp", "bmuf"] = "ddp"
    """ddp averages gradients; fsdp also shards the model; bmuf merges models every few steps."""
    wrap: Annotated[list[Text], Field(min_length=1, max_length=64)] | None = None
    """For fsdp: the classes of the modules to gather one at a time. Default: the model's blocks."""
    shard_ranks: Count | None = None
    """For fsdp: shard over groups of this many ranks, and replicate across groups. Default: all."""
    activation_checkpointing: bool | None = None
    """For fsdp: compute each wrapped module's activations again in the backward pass."""
    reduction: Literal["overlapped", "blocking"] | None = None
    """For ddp: reduce gradients during the backward pass (the default), or after it."""
    sync_every_steps: Count | None = None
    """For bmuf: the length of a block. Default: 50."""
    block_momentum: Decay | None = None
    """For bmuf: the momentum over blocks. Default: 1 - 1 / ranks."""
    block_lr: Positive | None = None
    """For bmuf: scales a block's mean change. Default: 1."""
    nesterov: bool | None = None
    """For bmuf: look ahead along the block momentum."""
    nesterov_rule: Literal["fairseq", "textbook"] | None = None
    """With nesterov. fairseq, the default, moves 1 + blockMomentum times as far as textbook."""
    warmup_steps: Whole | None = None
    """For bmuf: ranks train apart for this long, and then all take rank 0's model. Default: 0."""
    average_moments: bool | None = None
    """For bmuf: average the optimizer's moments at each merge too."""

    rules = (
        only_for("reduction", "ddp"),
        only_for("wrap", "fsdp"),
        only_for("shardRanks", "fsdp"),
        only_for("activationCheckpointing", "fsdp"),
        only_for("syncEverySteps", "bmuf"),
        only_for("blockMomentum", "bmuf"),
        only_for("blockLr", "bmuf"),
        only_for("nesterov", "bmuf"),
        only_for("warmupSteps", "bmuf"),
        only_for("averageMoments", "bmuf"),
        Rule(
            "nesterovRule needs nesterov: true",
            "!has(self.nesterovRule) || has(self.nesterov) && self.nesterov",
            lambda self: self.nesterov or not self.nesterov_rule,
        ),
    )


class InitFrom(Input):
    path: Text
    """A state dict saved by torch.save, such as a run's model.pt: a path, or a URL in a store."""
    exclude: list[Text] = Field(default=[], max_length=64)
    """Tensors whose names start with one of these keep their fresh values."""


class Best(Input):
    metric: Text
    """validationLoss, validationAccuracy, or a name that the recipe's loss or score returns."""
    mode: Literal["min", "max"] | None = None
    """Which way is better. Default: max if the name holds "accuracy", min if it holds "loss"."""

    rules = (
        Rule(
            "set mode to min or max: this metric's name does not say which is better",
            f"has(self.mode) || self.metric.matches('{_SPEAKS_FOR_ITSELF}')",
            lambda self: self.mode or re.search(_SPEAKS_FOR_ITSELF, self.metric),
        ),
    )


class Evaluate(Input):
    every_steps: Count | None = None
    """Default: after each epoch. There is always an evaluation at the end."""
    best: Best | None = None
    """What decides best.pt. Default: validationAccuracy, or without one validationLoss."""


class Checkpoint(Input):
    every_seconds: Count | None = None
    """Default: 300, unless everySteps is set."""
    every_steps: Count | None = None
    """Save at each multiple of this step."""
    keep: int = Field(default=3, ge=1, le=1000)
    """How many of the newest checkpoints stay."""


class Train(Input):
    recipe: str = Field(max_length=256, pattern=r"^[A-Za-z_][A-Za-z0-9_.]*(:[A-Za-z0-9_]+)?$")
    """A built-in recipe's name, or module:function."""
    params: dict[str, Any] = {}  # noqa: RUF012
    """The recipe's keyword arguments."""
    epochs: Count | None = None
    """The length of training in passes over the data."""
    steps: Count | None = None
    """The length of training in updates."""
    batch_size: Count
    """Samples per step over all workers."""
    micro_batch_size: Count | None = None
    """The most samples in one process's forward pass; gradients accumulate."""
    drop_last: bool = False
    """Skip an epoch's last batch if it is short."""
    seed: Whole = 0
    """Decides initial weights, sample order, augmentation and dropout."""
    optimizer: Optimizer | None = None
    """Required, unless the recipe brings its own."""
    schedule: Schedule = Field(default_factory=Schedule)
    """The learning rate over time."""
    label_smoothing: Decay = 0
    """For the default cross-entropy loss, in training only."""
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    """The type of the forward pass. Weights stay float32; fp16 scales the loss."""
    clip_grad_norm: Positive | None = None
    """Scale gradients down to this global norm."""
    skip_grad_norm: Positive | None = None
    """Skip a step whose gradient norm is above this. Non-finite ones are always skipped."""
    strategy: Strategy = Field(default_factory=Strategy)
    """How the workers' updates are combined."""
    sync_batch_norm: bool = False
    """Take batch-norm statistics over all workers."""
    compile: bool = False
    """Run the model through torch.compile."""
    deterministic: bool = False
    """Use only deterministic kernels, which exact recovery on GPUs needs. Usually slower."""
    allow_tf32: bool | None = None
    """Let GPUs compute float32 in TF32. Default, as in torch: in cuDNN but not in matmuls."""
    cudnn_benchmark: bool = False
    """Let cuDNN time its algorithms for each input shape, and keep the fastest."""
    loader_workers: int = Field(default=0, ge=0, le=256)
    """Data-loading processes beside each training process."""
    init_from: InitFrom | None = None
    """Weights to start from."""
    evaluate: Evaluate = Field(default_factory=Evaluate)
    """When to score the validation data."""
    checkpoint: Checkpoint = Field(default_factory=Checkpoint)
    """When to save. There is always a checkpoint on SIGTERM and at the end."""
    log_every_steps: Count = 10
    """Log each multiple of this step, the first and the last, and at least every 2 seconds."""
    profile_at_step: Count | None = None
    """Write a torch profiler trace of five steps, from this one on, to the run's folder."""
    sample_every_epochs: Count | None = None
    """How often the recipe's sample function runs. Default: every epoch, if it has one."""
    check_replicas_every_steps: Count = 500
    """Compare the ranks' states this often, besides after a start or recovery and before a save."""
    recovery: Literal["live", "inPlace", "handover", "checkpoint"] = "live"
    """The first way to try after a fault. live is inPlace on CPUs and handover on GPUs."""
    second_copy: bool = True
    """Keep each shard, or each rank's BMUF state, in a second pod too. It costs host memory."""

    rules = (
        exactly_one("epochs", "steps"),
        Rule(
            "cudnnBenchmark picks kernels by timing: remove it, or remove deterministic",
            "!self.deterministic || !self.cudnnBenchmark",
            lambda self: not (self.deterministic and self.cudnn_benchmark),
        ),
        Rule(
            "syncBatchNorm needs all ranks at every step: remove it, or use the ddp strategy",
            "!self.syncBatchNorm || !has(self.strategy) || self.strategy.name != 'bmuf'",
            lambda self: not self.sync_batch_norm or self.strategy.name != "bmuf",
        ),
    )

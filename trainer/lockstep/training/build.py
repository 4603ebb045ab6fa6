"""Builds the training state from the spec, and refuses a recipe that could not be trained."""

import dataclasses
import inspect
from collections.abc import Iterable, Iterator

import torch
from torch import nn

from lockstep.collectives import world
from lockstep.collectives.group import Group
from lockstep.errors import BadInput
from lockstep.nn.margin_head import deferred_weights
from lockstep.nn.sync_batch_norm import synchronise_batch_norms
from lockstep.notices import warn
from lockstep.optim.optimizers import build_optimizer
from lockstep.recipe import Recipe
from lockstep.tracking.reach import own_code
from lockstep.training import seeds
from lockstep.training.learner import Source
from lockstep.training.loading import BUILT_IN, load_recipe
from lockstep.training.materialize import Materializer, modules_of
from lockstep.training.plan import Plan
from lockstep.training.sources.orders import Sampled, Shuffled
from lockstep.training.sources.shards import is_stream
from lockstep.training.sources.stream import Stream
from lockstep.training.state import TrainingState
from lockstep.training.strategies import sharding
from lockstep.training.tokens import TokenRecipe
from lockstep.training.tracking.captured import can_be_saved, captured_state
from lockstep_api.train import Train

_HOOKS = "on_step", "on_evaluate", "on_end"
_NO_GROUP_YET = (
    "the recipe's function runs before there is a process group, so it cannot call"
    " torch.distributed: return the model without DistributedDataParallel, and the whole data set"
)


@dataclasses.dataclass
class Unsharded:
    """A recipe for FSDP, whose state can be built only once there is a process group."""

    recipe: Recipe
    plan: Plan
    source: Source

    def in_group(self, group: Group) -> TrainingState:
        recipe, train = self.recipe, self.plan.train
        captured = captured_state(recipe, None, own_code(train.recipe))
        root = sharding.shard(recipe, captured.values(), train, group)
        return _complete(recipe, self.plan, self.source, group.device, root)


def build(train: Train, device: torch.device) -> TrainingState | Unsharded:
    if train.strategy.name == "fsdp":
        return Unsharded(*_load(train))
    return build_state(train, device)


def build_state(train: Train, device: torch.device) -> TrainingState:
    recipe, plan, source = _load(train)
    for module in modules_of(recipe):
        Materializer(module, train.seed, device).fill_all()
        module.to(device)
    if _suits_channels_last(recipe, train, device):
        use_channels_last(recipe.model)
    return _complete(recipe, plan, source, device)


def _load(train: Train) -> tuple[Recipe, Plan, Source]:
    torch.manual_seed(train.seed)
    seeds.seed_host(train.seed)
    with deferred_weights(), sharding.announced(train), world.explaining_absence(_NO_GROUP_YET):
        recipe = load_recipe(train.recipe, train.params)
    _check_model(recipe)
    _check_functions(recipe)
    _check_against_spec(recipe, train)
    source, validates = _source(recipe, train), recipe.validation_data is not None
    if validates and not is_stream(recipe.validation_data):
        _count(recipe.validation_data, "validation_data")
    plan = Plan(train, source.steps_per_epoch, validates, samples_images=recipe.sample is not None)
    _check_schedule(plan)
    if train.sync_batch_norm:
        synchronise_batch_norms(recipe.model)
    if not recipe.model.training:
        recipe.model.train()
    return recipe, plan, source


def _complete(
    recipe: Recipe,
    plan: Plan,
    source: Source,
    device: torch.device,
    root: sharding.Root | None = None,
) -> TrainingState:
    train = plan.train
    optimizer = _optimizer(recipe, train)
    captured = captured_state(recipe, optimizer, own_code(train.recipe))
    recipe = dataclasses.replace(recipe, state={**recipe.state, **captured})
    return TrainingState(recipe, plan, source, optimizer, device, root)


def _suits_channels_last(recipe: Recipe, train: Train, device: torch.device) -> bool:
    """Only where no code of the user's could call `view` on such a tensor."""
    if device.type == "cuda" and train.precision == "fp32":
        return False  # cuDNN gains from it in half precision only
    functions = (
        recipe.loss,
        recipe.optimizer,
        recipe.score,
        recipe.sample,
        *(getattr(recipe, hook) for hook in _HOOKS),
    )
    is_stock = all(map(_is_stock, recipe.model.modules())) and not any(functions)
    return (train.recipe in BUILT_IN and not isinstance(recipe, TokenRecipe)) or is_stock


def _is_stock(module: nn.Module) -> bool:
    altered = module._forward_hooks or module._backward_hooks or "forward" in vars(module)
    return not altered and type(module).__module__.startswith(("torch.nn.modules.", "lockstep."))


def use_channels_last(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            module.weight.data = module.weight.data.to(memory_format=torch.channels_last)


def _source(recipe: Recipe, train: Train) -> Source:
    data, sampler = recipe.train_data, recipe.sampler
    if is_stream(data):
        if sampler is not None:
            raise BadInput("Recipe.sampler needs indices, and train_data is a stream: remove one")
        if train.strategy.name == "bmuf":
            raise BadInput("a stream does not work with the bmuf strategy: use ddp")
        return Stream(train, data)
    if sampler is None:
        return Shuffled(train, _count(data, "train_data"))
    if not isinstance(sampler, Iterable) or isinstance(sampler, Iterator):
        raise BadInput(
            "Recipe.sampler must be a torch Sampler, which can be read once for each epoch, not"
            f" {type(sampler).__name__}"
        )
    return Sampled(train, _count(data, "train_data"), sampler, own_code(train.recipe))


def _check_schedule(plan: Plan) -> None:
    schedule, cause = plan.train.schedule, "and the length of a stream is not known"
    if schedule.warmup_epochs and not plan.steps_per_epoch:
        raise BadInput(f"spec.train.schedule has warmupEpochs, {cause}: use warmupSteps")
    if schedule.name in ("linear", "cosine") and not (schedule.total_steps or plan.total_steps):
        raise BadInput(
            f"a {schedule.name} schedule needs the number of steps, {cause}: set spec.train.steps,"
            " or spec.train.schedule.totalSteps"
        )


def _count(data: object, name: str) -> int:
    if not all(hasattr(data, method) for method in ("__len__", "__getitem__")):
        raise BadInput(
            f"Recipe.{name} must be a Dataset with __len__ and __getitem__, or an"
            f" IterableDataset, not {type(data).__name__}"
        )
    if isinstance(data, tuple) and len(data) == 2 and all(map(torch.is_tensor, data)):
        raise BadInput(f"Recipe.{name} is a pair of tensors: put them in a TensorDataset")
    if not (length := len(data)):  # type: ignore[arg-type]
        raise BadInput(f"Recipe.{name} is empty")
    return length


def _check_model(recipe: Recipe) -> None:
    if not isinstance(recipe.model, nn.Module):
        raise BadInput(f"Recipe.model must be a torch.nn.Module, not {type(recipe.model).__name__}")
    parameters = list(recipe.model.parameters())
    if any(map(nn.parameter.is_lazy, (*parameters, *recipe.model.buffers()))):
        raise BadInput("Recipe.model has lazy parameters: run a batch through it in the recipe")
    if not any(parameter.requires_grad for parameter in parameters):
        raise BadInput("Recipe.model has no trainable parameters")
    if any(isinstance(module, nn.DataParallel) for module in recipe.model.modules()):
        warn(
            'Recipe.model uses nn.DataParallel, which puts "module." in the names of model.pt:'
            " remove it, since each rank has one device"
        )
    for name, item in recipe.state.items():
        if not (hasattr(item, "state_dict") and hasattr(item, "load_state_dict")):
            raise BadInput(f"Recipe.state[{name!r}] needs state_dict and load_state_dict methods")
        if not can_be_saved(item):
            raise BadInput(
                f"Recipe.state[{name!r}].state_dict() may hold only tensors, Python numbers,"
                " strings, lists and dicts"
            )


def _is_from(thing: object, *modules: str) -> bool:
    return str(getattr(thing, "__module__", "")).startswith(modules)


def _check_functions(recipe: Recipe) -> None:
    for name in ("loss", "count", "collate", "score", "sample", *_HOOKS):
        if (function := getattr(recipe, name)) is not None and not callable(function):
            raise BadInput(f"Recipe.{name} must be a function, not {type(function).__name__}")
    if _is_from(recipe.loss, "torch.nn.modules.loss", "torch.nn.functional"):
        raise BadInput(
            "Recipe.loss must be a function of the model and the batch:"
            " lambda model, batch: criterion(model(batch[0]), batch[1])"
        )
    optimizer = recipe.optimizer
    if (optimizer and not callable(optimizer)) or _is_from(optimizer, "torch.optim."):
        raise BadInput(
            "Recipe.optimizer must be a function of the model:"
            " lambda model: torch.optim.Adam(model.parameters())"
        )


def _check_against_spec(recipe: Recipe, train: Train) -> None:
    if train.label_smoothing and recipe.loss:
        raise BadInput("spec.train.labelSmoothing is for the default loss; this recipe has its own")
    for name in ("score", "on_evaluate"):
        if getattr(recipe, name) and recipe.validation_data is None:
            raise BadInput(
                f"Recipe.{name} runs with each evaluation, so it needs validation_data too"
            )
    if train.sample_every_epochs and not recipe.sample:
        raise BadInput("spec.train.sampleEveryEpochs is set, but the recipe has no sample function")
    if recipe.validation_data is None and (train.evaluate.best or train.evaluate.every_steps):
        raise BadInput("spec.train.evaluate is set, but the recipe has no validation_data")


def _optimizer(recipe: Recipe, train: Train) -> torch.optim.Optimizer:
    if recipe.optimizer and train.optimizer:
        raise BadInput("the recipe brings its own optimizer: remove spec.train.optimizer")
    if train.optimizer:
        return build_optimizer(train.optimizer, recipe.model)
    if recipe.optimizer is None:
        raise BadInput("spec.train.optimizer is required, such as {name: adamw, lr: 0.001}")
    optimizer = recipe.optimizer(recipe.model)
    if not all(hasattr(optimizer, name) for name in ("param_groups", "step", "state_dict")):
        raise BadInput(
            f"Recipe.optimizer must return one optimizer, not {type(optimizer).__name__}: give it a"
            " parameter group for each part of the model, and step a scheduler in Recipe.on_step"
        )
    if isinstance(optimizer, torch.optim.SparseAdam):
        raise BadInput(
            "Recipe.optimizer: gradients are summed densely, so use Adam, not SparseAdam"
        )
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure and closure.default is closure.empty:
        raise BadInput(
            f"Recipe.optimizer: {type(optimizer).__name__} needs a closure, but a step computes its"
            " gradients once: choose another optimizer"
        )
    known = set(recipe.model.parameters())
    if any(p not in known for group in optimizer.param_groups for p in group["params"]):
        raise BadInput(
            "Recipe.optimizer holds parameters that are not in Recipe.model: add them, and make"
            " the optimizer within that function, from the model that it is given"
        )
    return optimizer

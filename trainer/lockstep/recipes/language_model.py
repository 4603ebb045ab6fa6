"""The built-in `language_model` recipe: full or LoRA fine-tuning of a causal language model."""

import os
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from lockstep.errors import BadInput
from lockstep.notices import notice
from lockstep.recipe import Recipe, StepContext
from lockstep.recipes.params import Data, checked
from lockstep.state.packing import is_dtensor
from lockstep.storage.files import MODEL
from lockstep.storage.folder import Folder
from lockstep.training.strategies.sharding import will_be_sharded
from lockstep.training.tokens import TokenRecipe
from lockstep.training.weights import read_weights
from lockstep_api.text import printable

try:
    import peft
    import transformers

    from lockstep.recipes import packing_check
    from lockstep.recipes.data import chat_template, corpus, data_files, tokenizing
except ModuleNotFoundError as error:
    raise BadInput(
        f"language_model needs {error.name}: pip install transformers peft, or set"
        " spec.requirements to those"
    ) from None

PRETRAINED = "pretrained"
_DATA, _VALIDATION_DATA = "spec.train.params.data", "spec.train.params.validation_data"
Files = Data | Annotated[list[Data], Field(min_length=1)]


@checked
def build(
    model: Data,
    data: Files,
    max_length: Annotated[int, Field(ge=2)] = 1024,
    lora_rank: Annotated[int, Field(ge=0, le=4096)] = 0,
    packing: bool = True,
    validation_data: Files | None = None,
    validation_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.05,
    base_dtype: Literal["float32", "bfloat16"] = "float32",
    gradient_checkpointing: bool = False,
) -> Recipe:
    if base_dtype != "float32" and not lora_rank:
        raise BadInput("spec.train.params.base_dtype is for frozen weights: set lora_rank too")
    # In the type of its files, a model stays in them until its blocks are sharded.
    is_cast_later = will_be_sharded.get() and base_dtype == "float32"
    tokenizer, network = _load(model, "auto" if is_cast_later else base_dtype, max_length)
    if gradient_checkpointing:
        network.gradient_checkpointing_enable({"use_reentrant": False})
    if packing and not packing_check.isolates(
        network.config, lambda: _load(model, "auto", max_length)[1], _cache()
    ):
        notice(f"training without packing, since {model} lets packed sequences see each other")
        packing = False
    loss = NextTokenLoss(network, is_packed=packing)
    generation = network.generation_config
    stops = _stop_tokens(generation)
    if lora_rank:
        network = _with_adapters(network, lora_rank)

    def read(files: list[data_files.File], field: str) -> corpus.Corpus:
        return corpus.open_corpus(files, field, tokenizer, stops, max_length, _cache())

    found = _find(data, _DATA)
    to_validate = found.validation if validation_fraction else []
    if validation_data:
        named = _find(validation_data, _VALIDATION_DATA)
        to_validate = named.validation or named.training
    training = validation = read(found.training, _DATA)
    kept, held_out = corpus.hold_out(training, 0 if to_validate else validation_fraction)
    if to_validate:
        validation = read(to_validate, _VALIDATION_DATA if validation_data else _DATA)
        held_out = np.arange(len(validation))
    notice(f"{len(kept)} sequences to train on, and {len(held_out)} for validation")
    if os.environ.get("RANK", "0") == "0":  # not a notice, which would also reach the report
        sample = corpus.marked_sample(training, kept[0], tokenizer)
        print(printable(f"a sample, with its targets in « »: {sample}"), file=sys.stderr)
    if new_stops := [token for token in training.stops if token not in stops]:
        generation.eos_token_id = [*stops, *new_stops]
    pack_to = max_length if packing else None
    recipe = TokenRecipe(
        model=network,
        train_data=corpus.Rows(training, kept, pack_to),
        validation_data=corpus.Rows(validation, held_out, pack_to) if len(held_out) else None,
        collate=corpus.collate,
        count=lambda batch: len(batch["targets"]),
        loss=loss,
        on_end=lambda context: _export(context, tokenizer, generation),
    )
    recipe.dtype = torch.float32 if is_cast_later else None
    return recipe


def _find(files: Files, field: str) -> data_files.Splits:
    return data_files.find([files] if isinstance(files, str) else files, field)


def _stop_tokens(generation: Any) -> list[int]:
    stops = generation.eos_token_id
    return [stops] if isinstance(stops, int) else list(stops or ())


def _cache() -> Path:
    """Under another user id than the image's, the home folder is read-only."""
    path = Path(tempfile.gettempdir(), f"lockstep-tokens-{os.getuid()}")
    path.mkdir(0o700, exist_ok=True)
    if path.lstat().st_uid != os.getuid():
        raise BadInput(f"{path} belongs to another user: set TMPDIR to a folder of your own")
    return path


def _load(name: str, dtype: str, max_length: int) -> tuple[Any, Any]:
    transformers.logging.disable_progress_bar()
    options: dict[str, Any] = {"trust_remote_code": False}
    try:
        network = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype, **options)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        raise BadInput(
            f"spec.train.params.model: cannot load {name} ({cause:.300}); name a causal language"
            " model on the Hugging Face Hub or in a folder, and set HF_TOKEN if it is gated"
        ) from None
    if not (tokenizer.is_fast and tokenizer.eos_token and tokenizer("a")["input_ids"]):
        raise BadInput(
            f"spec.train.params.model: {name} needs a tokenizer.json with an end-of-text token:"
            " save its tokenizer there too"
        )
    limit = getattr(network.config.get_text_config(), "max_position_embeddings", None)
    if limit and max_length > limit:
        raise BadInput(f"spec.train.params.max_length: {name} takes {limit} tokens at most")
    if not tokenizer.chat_template:
        has_bos = tokenizing.adds_bos(tokenizer)
        tokenizer.chat_template = chat_template.plain_template(has_bos=has_bos)
    return tokenizer, network


def _with_adapters(network: Any, rank: int) -> Any:
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear"
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft corrects that itself
        adapted: Any = peft.get_peft_model(network, config)
    # peft rounds them to the type of the frozen weights, which depends on the strategy.
    for layer in adapted.modules():
        if hasattr(layer, "reset_lora_parameters"):
            layer.reset_lora_parameters(adapted.active_adapter, config.init_lora_weights)
    return adapted


class NextTokenLoss:
    """Gives the output layer only the positions that have a target.

    With a large vocabulary that layer takes much of a step's time, and most of its memory.
    """

    def __init__(self, network: Any, *, is_packed: bool) -> None:
        self._inputs = ("input_ids", "position_ids") if is_packed else ("input_ids",)
        self._positions: Tensor | None = None
        network.get_output_embeddings().register_forward_pre_hook(self._select)

    def _select(self, _: nn.Module, inputs: tuple[Tensor]) -> Tensor | None:
        return None if self._positions is None else inputs[0].flatten(0, 1)[self._positions][None]

    def __call__(self, model: Any, batch: dict[str, Tensor]) -> Tensor:
        self._positions = batch["predicting"]
        try:
            inputs = {name: batch[name] for name in self._inputs}
            logits = model(**inputs, use_cache=False).logits
        finally:
            self._positions = None
        return functional.cross_entropy(logits.squeeze(0).float(), batch["targets"])


def _export(context: StepContext, tokenizer: Any, generation: Any) -> None:
    if context.rank:
        return
    model: Any = context.model
    options: dict[str, Any] = {}
    if isinstance(model, peft.PeftModel):
        options["save_embedding_layers"] = False
    if any(map(is_dtensor, model.parameters())):
        weights = read_weights(Folder(context.run_dir).url(MODEL), "the trained weights")
        options |= {"state_dict": dict(weights), "max_shard_size": "1GB"}
    with tempfile.TemporaryDirectory() as draft, torch.no_grad():
        model.save_pretrained(draft, **options)
        generation.to_json_file(f"{draft}/generation_config.json")  # an adapter would have none
        tokenizer.save_pretrained(draft)
        folder = Folder(context.run_dir)
        # The configuration last, since without it nothing opens a folder that is half written.
        for path in sorted(Path(draft).rglob("*"), key=lambda path: "config" in path.name):
            if path.is_file():
                with path.open("rb") as stream:
                    name = f"{PRETRAINED}/{path.relative_to(draft)}"
                    folder.upload(name, stream, path.stat().st_size)

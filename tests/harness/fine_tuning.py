"""Projects for the tools that people fine-tune with, as their manuals have them, at a tiny size."""

import json
import random
from typing import NamedTuple

import torch
import yaml

from tests.harness.projects import write_tree

STEPS = 12
"""More than an epoch, on two ranks."""
_WORDS = "the a red blue small cat dog bird sees likes runs sleeps here there today".split()  # noqa: SIM905
_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"


def write_model(folder):
    """A Llama with a tokenizer of whole words. Its frozen weights are large enough to leave out."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    vocabulary = {word: n for n, word in enumerate(["<unk>", "<s>", "</s>", "<pad>", *_WORDS])}
    words = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, chat_template=_TEMPLATE, **special)
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
    config = LlamaConfig(vocab_size=len(vocabulary), num_attention_heads=4, **sizes)
    config.update({"attention_dropout": 0.1, "pad_token_id": 3})
    torch.manual_seed(0)
    LlamaForCausalLM(config).save_pretrained(folder)


def rows(*columns, count=32, words=(3, 8)):
    draw = random.Random(0)

    def sentence():
        return " " + " ".join(draw.choices(_WORDS, k=draw.randint(*words)))

    return "".join(json.dumps({c: sentence() for c in columns}) + "\n" for _ in range(count))


class Tool(NamedTuple):
    environment: str
    command: str
    files: dict
    under_torchrun: str
    """What plain torchrun runs in the command's place."""
    weights: str = "output/*.safetensors"

    def write(self, folder):
        write_model(folder / "model")
        return write_tree(folder, self.files)


_TRAINER = {
    "output_dir": "output",
    "max_steps": STEPS,
    "per_device_train_batch_size": 2,
    "learning_rate": 0.001,
    "logging_steps": 2,
    "save_steps": 5,
    "use_cpu": True,
    "bf16": False,
    "disable_tqdm": True,
    "report_to": "none",
}
LORA = {"use_peft": True, "lora_r": 4, "lora_dropout": 0.1, "lora_target_modules": "all-linear"}


def trl(method, columns, files=(), **settings):
    config = {"model_name_or_path": "model", "dataset_name": "data", **_TRAINER, **settings}
    files = {"config.yaml": yaml.dump(config), "data/train.jsonl": rows(*columns), **dict(files)}
    arguments = f"{method} --config config.yaml"
    return Tool("tools", f"trl {arguments}", files, f"-m trl.scripts.{arguments}")


_REWARD = (
    "def variety(completions, **_):\n    return [len(set(one.split())) for one in completions]\n"
)
_LLAMA_FACTORY = {
    "model_name_or_path": "model",
    "stage": "sft",
    "do_train": True,
    "finetuning_type": "lora",
    "lora_dropout": 0.1,
    "dataset": "mine",
    "template": "empty",
    "gradient_accumulation_steps": 2,
    **_TRAINER,
}
_LLAMA_FACTORY_FILES = {
    "config.yaml": yaml.dump(_LLAMA_FACTORY),
    "data/dataset_info.json": json.dumps({"mine": {"file_name": "train.jsonl"}}),
    "data/train.jsonl": rows("instruction", "input", "output"),
}
_SENTENCES = f"""
import transformers
from datasets import load_dataset
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer
from sentence_transformers import SentenceTransformerTrainingArguments as Arguments
from sentence_transformers.losses import MultipleNegativesRankingLoss

transformers.set_seed(0)
model = SentenceTransformer("model")
arguments = Arguments(batch_sampler="no_duplicates", ddp_find_unused_parameters=False, **{_TRAINER})
data = load_dataset("json", data_files="train.jsonl", split="train")
loss = MultipleNegativesRankingLoss(model)
trainer = SentenceTransformerTrainer(model, arguments, train_dataset=data, loss=loss)
trainer.train()
trainer.save_model()
"""
_LIGHTNING_CLI = """
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringDataModule, DemoModel

LightningCLI(DemoModel, BoringDataModule)
"""
_LIGHTNING_CONFIG = {
    "seed_everything": 0,
    "trainer": {
        "accelerator": "cpu",
        "strategy": "ddp",
        "max_epochs": 2,
        "limit_train_batches": STEPS // 2,
        "logger": False,
        "default_root_dir": "output",
    },
}

TOOLS = {
    "trl sft": trl("sft", ["text"], **LORA),
    "trl sft with QLoRA": trl("sft", ["text"], load_in_4bit=True, **LORA),
    "trl dpo": trl("dpo", ["prompt", "chosen", "rejected"]),
    "trl grpo": trl(
        "grpo",
        ["prompt"],
        {"rewards.py": _REWARD},
        reward_funcs=["rewards.variety"],
        num_generations=2,
        num_iterations=3,
        max_completion_length=8,
        beta=0.1,
    ),
    "llamafactory": Tool(
        "llamafactory",
        "llamafactory-cli train config.yaml",
        _LLAMA_FACTORY_FILES,
        "-m llamafactory.cli train config.yaml",
    ),
    "llamafactory through its torchrun": Tool(
        "llamafactory",
        "env FORCE_TORCHRUN=1 NPROC_PER_NODE=1 llamafactory-cli train config.yaml",
        _LLAMA_FACTORY_FILES,
        "-m llamafactory.cli train config.yaml",
    ),
    "sentence-transformers": Tool(
        "tools",
        "python train.py",
        {"train.py": _SENTENCES, "train.jsonl": rows("anchor", "positive")},
        "train.py",
    ),
    "LightningCLI": Tool(
        "tools",
        "python main.py fit --config fit.yaml --trainer.devices 1 --trainer.num_nodes 2",
        {"main.py": _LIGHTNING_CLI, "fit.yaml": yaml.dump(_LIGHTNING_CONFIG)},
        "main.py fit --config fit.yaml --trainer.devices 2",
        weights=f"output/checkpoints/*step={STEPS}.ckpt",
    ),
}


def weights_in(folder, tool):
    from safetensors.torch import load_file

    (path,) = folder.glob(tool.weights)
    return torch.load(path)["state_dict"] if path.suffix == ".ckpt" else load_file(path)

"""distilgpt2, and text to tune it on."""

import json
import random
import shutil

from huggingface_hub import snapshot_download

NAME = "distilbert/distilgpt2"
_FILES = ["config.json", "model.safetensors", "tokenizer*.json", "vocab.json", "merges.txt"]
_THINGS = ["kettle", "lantern", "bicycle", "violin", "ladder", "compass", "teapot", "anchor"]
_PLACES = ["attic", "cellar", "garden", "harbour", "kitchen", "library", "shed", "tower"]


def download():
    return snapshot_download(NAME, allow_patterns=_FILES)


def without_dropout(folder):
    config = json.loads((shutil.copytree(download(), folder) / "config.json").read_text())
    rates = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
    (folder / "config.json").chmod(0o644)
    (folder / "config.json").write_text(json.dumps(config | rates))
    return str(folder)


def byte_tokenizer(template):
    """One token for each byte, and the special tokens <end> and <turn>."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    inner = Tokenizer(models.BPE({letter: id for id, letter in enumerate(letters)}, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    inner.add_special_tokens(["<end>", "<turn>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="<end>", chat_template=template
    )


def documents(count, most_sentences=4, seed=0):
    generator = random.Random(seed)

    def sentence():
        return f"The {generator.choice(_THINGS)} is kept in the {generator.choice(_PLACES)}."

    lengths = (generator.randint(1, most_sentences) for _ in range(count))
    return [" ".join(sentence() for _ in range(length)) for length in lengths]


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def trainer_for(folder, batches, output, lr, callbacks=(), **options):
    """The Hugging Face Trainer on these batches of texts, in this order."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.pad_token = tokenizer.eos_token
    rows = [tokenizer(text + tokenizer.eos_token) for batch in batches for text in batch]

    def collate(rows):
        batch = tokenizer.pad(rows, return_tensors="pt")
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        # Nothing predicts a row's first token, but for GPT-2 the Trainer would count it.
        labels[:, 0] = -100
        return {**batch, "labels": labels}

    class InOrder(transformers.Trainer):
        def _get_train_sampler(self, *_):
            return torch.utils.data.SequentialSampler(rows)

    arguments = transformers.TrainingArguments(
        output,
        per_device_train_batch_size=len(batches[0]),
        num_train_epochs=1,
        learning_rate=lr,
        lr_scheduler_type="constant",
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
        **options,
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return InOrder(
        model, arguments, collate, [dict(row) for row in rows], callbacks=list(callbacks)
    )

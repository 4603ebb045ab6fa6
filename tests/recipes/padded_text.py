"""Fine-tunes distilgpt2 without dropout, on sentences of very different lengths."""

from transformers import AutoModelForCausalLM, AutoTokenizer

import lockstep

SENTENCE = (
    "The ferry left the harbour before dawn, and by noon the passengers on the upper deck could"
    " see the first of the islands, low and grey against a sky that promised rain for the evening."
)
WORDS = SENTENCE.split()


def sentences(lengths):
    return [" ".join(WORDS[start : start + length]) for start, length in enumerate(lengths)]


def build(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(folder, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)

    def collate(texts):
        batch = dict(tokenizer(texts, padding=True, return_tensors="pt"))
        return batch | {
            "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        }

    return lockstep.Recipe(
        model=model,
        # A sentence of one token has nothing to predict.
        train_data=sentences([1, 22, 3, 2, 17, 4, 2, 25, 3, 9]),
        validation_data=sentences([1, 2, 24, 3, 12]),
        collate=collate,
        loss=lambda model, batch: model(**batch).loss,
        count=lambda batch: (batch["labels"][:, 1:] != -100).sum(),
    )

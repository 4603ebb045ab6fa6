"""Text and chats, from files to the targets of a batch."""

import gzip
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lockstep import BadInput
from lockstep.recipes.data import corpus, data_files, text_files
from lockstep.recipes.data.chat_template import plain_template
from lockstep.recipes.data.records import Reader
from tests.harness import language
from tests.harness.projects import write_tree

pytestmark = pytest.mark.xdist_group("distilgpt2")

MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Name a café.\u2028"},
    {"role": "assistant", "content": "a"},
    {"role": "user", "content": "Another?"},
    {"role": "assistant", "content": "Chez Zoë 😀"},
]
LINES = "".join(
    json.dumps(one, ensure_ascii=False) + "\n" for one in ({"messages": MESSAGES}, {"text": "é"})
)
SHARE_GPT = [
    {"from": {"user": "human", "assistant": "gpt"}.get(m["role"], "System"), "value": m["content"]}
    for m in MESSAGES
]
CHAT_ML = (
    "{% for m in messages %}<|endoftext|>{{ m.role }}\n{{ m.content | trim }}<|endoftext|>\n"
    "{% endfor %}"
)


def read(path, data):
    path.write_bytes(data)
    (file,) = data_files.find([str(path)], "data").training
    return [one[1] for one in text_files.read(file, Reader())]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.jsonl", LINES.encode()),
        ("a[1].JSONL", LINES.replace("\n", " \r\n\r\n").encode("utf-8-sig")),
        ("a.jsonl", LINES.replace("\n", "\n\ufeff").removesuffix("\n\ufeff").encode()),
        ("a.jsonl", LINES.replace("\n", "\r").encode("utf-16")),
        ("a.jsonl.gz", gzip.compress(LINES.encode())),
        ("a.json", json.dumps([{"conversations": SHARE_GPT}, {"text": "é"}], indent=2).encode()),
        ("a.jsonl", json.dumps([{"conversations": SHARE_GPT}, {"text": "é"}]).encode()),
    ],
    ids=["clean", "Notepad", "joined", "PowerShell", "gzip", "ShareGPT", "array"],
)
def test_files_as_people_save_them_give_the_same_records(tmp_path, name, data):
    assert read(tmp_path / name, data) == [MESSAGES, "é"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "a"', "not JSON"),
        (b"[" * 10**5, "not JSON"),
        (b'"a"', "it must be a JSON object"),
        (b'{"txt": "a"}', "it has only 'txt'"),
        (b'{"text": 3}', '"text" must be a string, not 3'),
        (b'{"instruction": "a", "output": null, "text": "a"}', "its prompt or its answer is empty"),
        (b'{"prompt": "a", "completion": "b", "label": 2}', "'label' must be 0 or 1"),
        (b'{"text": "caf\xe9"}', "not UTF-8 text"),
        (b'{"text": "\\ud83d"}', '"text" holds half of a surrogate pair'),
        (b'{"messages": [{"role": "user", "content": "a"}]}', "no message has the role assistant"),
        (
            b'{"messages": [{"role": "bot", "content": "a"}]}',
            "message 1 must have the role",
        ),
        (b'{"prompt": "a", "completion": "b", "weight": 0.5}', "'weight' must be 0 or 1"),
        (b'{"prompt": "a", "completion": "b", "images": ["c"]}', "'images' changes what is"),
        (b'{"prompt": "a", "chosen": "b", "rejected": "c"}', "it has only 'prompt', 'chosen'"),
        (b'{"prompt": "a", "completion": "b", "tools": "c"}', '"tools" must be a list'),
        (b'{"prompt": "a", "completion": {}}', "the content of message 2 must be a string"),
    ],
    ids=range(16),
)
def test_a_bad_line_is_named_by_file_and_number(tmp_path, line, message):
    with pytest.raises(BadInput, match=f"a.jsonl, line 4: {message}"):
        read(tmp_path / "a.jsonl", LINES.encode() + b"\n" + line)


def test_a_folder_gives_its_data_files_in_order_and_names_what_it_does_not_read(tmp_path, notices):
    names = "b.txt a.jsonl.gz .DS_Store ._b.txt photo.png README.md LICENSE dataset_info.json"
    write_tree(tmp_path, dict.fromkeys(names.split(), ""))
    found = data_files.find([str(tmp_path), f"{tmp_path}/*.jsonl.gz"], "data").training
    assert [file.url for file in found] == [f"{tmp_path}/a.jsonl.gz", f"{tmp_path}/b.txt"]
    assert notices[0].startswith("warning: data: not reading photo.png,")
    with pytest.raises(BadInput, match=r"photo\.png is none of \.jsonl"):
        data_files.find([f"{tmp_path}/photo.png"], "data")


@pytest.mark.parametrize(
    ("place", "training", "validation", "neither"),
    [
        (
            "",
            "data/train-0-of-1.parquet",
            "data/validation-0.parquet",
            "data/test-0.parquet card.md",
        ),
        ("/data/*.parquet", "data/sft.parquet", "", "data/test-0.parquet"),
        ("", "train_test_split/train.csv", "", "train_test_split/test.csv requirements.txt"),
        ("/test", "test/a.jsonl test/b.jsonl", "", ""),
        ("", "wiki.train.txt", "wiki.valid.txt", "wiki.test.txt README.zh-CN.md"),
        ("", "dev-setup.md notice_2021.txt testing.md training-guide.md", "", "LICENSE.txt"),
    ],
)
def test_only_the_training_split_is_trained_on(tmp_path, place, training, validation, neither):
    write_tree(tmp_path, dict.fromkeys(f"{training} {validation} {neither} README.md".split(), ""))
    found = data_files.find([f"{tmp_path}{place}"], "data")
    names = [[file.url.removeprefix(f"{tmp_path}/") for file in some] for some in found]
    assert names == [training.split(), validation.split()]


PAIR = [{"role": "user", "content": "a, b; é\nc"}, {"role": "assistant", "content": '  "d"'}]


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("a.csv", 'prompt,completion\n"a, b; é\nc","  ""d"""\n', "utf-8"),
        ("a.CSV", ',Prompt , Completion\r\n0,"a, b; é\r\nc","  ""d"""\r\n,,\r\n', "utf-8-sig"),
        ("a.csv", '\nquestion;answer\n"a, b; é\nc";"  ""d"""', "utf-8"),
        ("a.csv", 'prompt, completion\n"a, b; é\nc", "  ""d"""\n', "utf-8"),
        ("a.tsv", 'input\toutput\n"a, b; é\nc"\t"  ""d"""\n', "utf-16"),
    ],
    ids=["clean", "Excel", "semicolons", "spaces", "tabs"],
)
def test_a_spreadsheet_is_read_by_its_columns(tmp_path, name, text, encoding):
    assert read(tmp_path / name, text.encode(encoding)) == [PAIR]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.csv", b"some,prose\n", "its first line must name the columns"),
        ("a.csv", b"text\none, two\n", "line 2: it has 2 cells for 1 columns"),
        ("a.csv", b'text\n"never closed\n', "line 2: not CSV"),
        ("a.jsonl.xz", b"version https://git-lfs.github.com/spec/v1\n", "cannot read"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1\n", "with git lfs"),
    ],
)
def test_a_broken_table_is_named(tmp_path, name, data, message):
    with pytest.raises(BadInput, match=message):
        read(tmp_path / name, data)


def test_parquet_and_arrow_give_the_records_that_were_put_in(tmp_path):
    table = pyarrow.table({"messages": [MESSAGES, None], "text": [None, "é"]})
    parquet, arrow = pyarrow.BufferOutputStream(), pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(table, parquet)
    with pyarrow.ipc.new_stream(arrow, table.schema) as stream:
        stream.write(table)
    for name, written in (("a.parquet", parquet), ("a.arrow", arrow)):
        assert read(tmp_path / name, written.getvalue().to_pybytes()) == [MESSAGES, "é"]


@pytest.fixture(scope="module")
def tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(language.download())


def batch_of(tokenizer, path, max_length):
    opened = corpus.open_corpus(
        data_files.find([str(path)], "data").training,
        "data",
        tokenizer,
        [],
        max_length,
        path.parent,
    )
    return corpus.collate(list(corpus.Rows(opened, np.arange(len(opened)), None)))


@pytest.mark.parametrize(
    ("template", "space"),
    [(plain_template(has_bos=False), " "), (CHAT_ML, "")],
    ids=["plain", "own"],
)
def test_only_the_answers_of_a_chat_are_targets(tokenizer, tmp_path, template, space, notices):
    tokenizer.chat_template, path = template, tmp_path / "a.jsonl"
    language.write_lines(path, [{"messages": MESSAGES}])
    batch = batch_of(tokenizer, path, 99)
    assert tokenizer.decode(batch["input_ids"][0]) == tokenizer.apply_chat_template(
        MESSAGES, tokenize=False
    ).rstrip("\n")
    assert (
        tokenizer.decode(batch["targets"])
        == f"{space}a<|endoftext|>{space}Chez Zoë 😀<|endoftext|>"
    )
    assert batch["input_ids"].flatten()[batch["predicting"] + 1].equal(batch["targets"])
    assert not notices
    batch_of(tokenizer, path, batch["input_ids"].shape[1] - 4)
    assert f"answers are cut off in 1 chat, first in {path}, line 1" in notices[0]


def test_a_long_text_loses_no_token_and_an_edit_is_noticed(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "_PIECE_CHARACTERS", 100)
    for count in (20, 21):
        (path := tmp_path / "a.txt").write_text(text := "\n".join(language.documents(count)))
        rows = batch_of(tokenizer, path, 16)["input_ids"]
        assert tokenizer.decode(rows.flatten()).rstrip("!") == f"{text}<|endoftext|>"


@given(st.lists(st.integers(1, 20), min_size=1))
def test_packed_rows_fit_and_no_two_could_be_joined(lengths):
    totals = sorted(np.bincount(corpus.pack(np.array(lengths), 20), lengths))
    assert totals[-1] <= 20 and (len(totals) == 1 or totals[0] + totals[1] > 20)

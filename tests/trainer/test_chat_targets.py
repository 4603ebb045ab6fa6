"""Which characters of a chat the model learns, whatever its layout and the model's template."""

import itertools

import pytest
import torch
import transformers

from lockstep import BadInput
from lockstep.recipes.data.chat_template import plain_template
from lockstep.recipes.data.records import Reader
from lockstep.recipes.data.tokenizing import Tokenizing
from lockstep.recipes.packing_check import is_isolating
from lockstep.training.loading import load_recipe
from tests.harness import language

pytestmark = pytest.mark.quick


def template(body, end="<end>", prompt=""):
    return (
        f"{{% for m in messages %}}<turn>{{{{ m.role[0] }}}}:{body}{end}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<turn>a:{prompt}{{% endif %}}"
    )


TURNS = template("{{ m.content }}")
LAST_THOUGHT = template("{{ m.content if loop.last else m.content.split('</think>')[-1] }}")
NO_THOUGHTS = template("{{ m.content.split('</think>')[-1] }}", prompt="<think>")
OWN_MARKS = template(
    "{% if m.role == 'assistant' %}~{% generation %}{{ m.content }}<end>{% endgeneration %}"
    "{% else %}{{ m.content }}<end>{% endif %}",
    end="",
)


def chat(*contents, **more):
    roles = itertools.cycle(["user", "assistant"])
    turns = [one if isinstance(one, dict) else {"content": one} for one in contents]
    return {"messages": [{"role": role} | turn for role, turn in zip(roles, turns)], **more}  # noqa: B905


def marked(record, source=TURNS, stops=()):
    """Each sequence, with its targets in brackets, and then what the user is told."""
    tokenizer, reader = language.byte_tokenizer(source), Reader()
    tokenizing = Tokenizing(tokenizer, tokenizer.convert_tokens_to_ids(list(stops)), 1000)
    lines = []
    for sequence in tokenizing.sequences(filter(None, [reader.read(record, "here")])):
        runs = itertools.groupby(zip(*sequence, strict=True), key=lambda pair: pair[1])
        texts = ((flag, tokenizer.decode([token for token, _ in run])) for flag, run in runs)
        lines.append("".join(f"[{text}]" if flag else text for flag, text in texts))
    return [*lines, *reader.notices(), *tokenizing.warnings()]


ONE = "<turn>u:q<end><turn>a:[r<end>]"
SECOND = "<turn>u:p<end><turn>a:b<end>" + ONE
SHARE_GPT = [{"from": "human", "value": "q"}, {"from": "gpt", "value": "r"}]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (chat("p", "b", "q", "r"), ["<turn>u:p<end><turn>a:[b<end>]" + ONE]),
        ({"system": "s", "conversations": SHARE_GPT}, ["<turn>s:s<end>" + ONE]),
        (chat("p", {"content": "b", "weight": 0}, "q", "r"), [SECOND]),
        (chat("p", {"content": "b", "train": False}, "q", "r"), [SECOND]),
        ({"prompt": chat("p", "b", "q")["messages"], "completion": "r"}, [SECOND]),
        ({"instruction": "q", "input": "", "output": "r", "id": 7}, [ONE]),
        ({"instruction": "q", "input": "i", "output": "r"}, [ONE.replace("q", "q\n\ni")]),
        ({"instruction": "q", "output": "r", "history": [["p", "b"]]}, [SECOND]),
        ({"prompt": "q", "completion": "r", "label": True}, [ONE]),
        ({"instruction": "q", "question": "i", "answer": "r"}, [ONE.replace("q", "q\n\ni")]),
        ({"question": "q", "answer": 4}, [ONE.replace("[r", "[4")]),
        ({"prompt": "q", "completion": '[{"role": "assistant", "content": "r"}]'}, [ONE]),
        (
            {"prompt": "q", "completion": "r", "label": False},
            ["not training on 1 record whose 'label' is 0 or false"],
        ),
        (
            chat("q", "r", reward=-1),
            [ONE, "warning: ignoring the keys 'reward', first in here: they are not understood"],
        ),
    ],
)
def test_every_layout_gives_its_answers_as_targets(record, expected):
    assert marked(record) == expected


THINKING = chat("p", "<think>x</think>b", "q", "<think>y</think>r")
INDENTED = ["<turn>u:q<end><turn>a:[    r<end>]"]


@pytest.mark.parametrize(
    ("source", "record", "expected"),
    [
        (
            LAST_THOUGHT,
            THINKING,
            [
                "<turn>u:p<end><turn>a:[<think>x</think>b<end>]",
                "<turn>u:p<end><turn>a:b<end><turn>u:q<end><turn>a:[<think>y</think>r<end>]",
            ],
        ),
        (
            NO_THOUGHTS,
            chat("q", "<think>y</think>r"),
            [
                ONE,
                "the model's chat template leaves an answer's reasoning out of training,"
                " first in here",
            ],
        ),
        (OWN_MARKS, chat("q", "r"), ["<turn>u:q<end><turn>a:~[r<end>]"]),
        (TURNS, chat("q", "    r"), INDENTED),
        (template("{{ m.content | trim }}"), chat("q", "    r"), INDENTED),
        (
            template("{{ m.content.split('</think>') | map('trim') | join('</think>') }}"),
            chat("q", "<think>y</think>\n    r"),
            ["<turn>u:q<end><turn>a:[<think>y</think>    r<end>]"],
        ),
        (template("{{ m.content[0].text }}"), chat("q", "r"), [ONE]),
        (TURNS.partition("{% if add")[0], chat("q", "r"), [ONE]),
        (template("{{ m.content }}", end=""), chat("q", "r"), ["<turn>u:q<turn>a:[r<end>]"]),
    ],
    ids=[
        "rewrites",
        "drops",
        "marks",
        "indented",
        "trims",
        "thinks",
        "parts",
        "no-prompt",
        "no-end",
    ],
)
def test_every_template_gives_the_answers_and_a_token_to_stop_at(source, record, expected):
    assert marked(record, source) == expected


def test_a_model_that_stops_at_the_next_turn_learns_that():
    found = marked(chat("q", "r"), template("{{ m.content }}", end=""), stops=["<turn>"])
    assert found == ["<turn>u:q<turn>a:[r<turn>]"]


CALL = {"name": "f", "arguments": {"x": 1}}
OPEN_AI = chat(
    "q",
    {"content": None, "tool_calls": [{"function": CALL | {"arguments": '{"x": 1}'}}]},
    {"role": "tool", "content": "2"},
    "r",
    tools=[{"type": "function", "function": {"name": "f"}}],
)
AS_SHARE_GPT = {
    "tools": '[{"name": "f"}]',
    "conversations": [
        SHARE_GPT[0],
        {"from": "function_call", "value": '{"name": "f", "arguments": {"x": 1}}'},
        {"from": "observation", "value": "2"},
        SHARE_GPT[1],
    ],
}


@pytest.mark.parametrize("record", [OPEN_AI, AS_SHARE_GPT], ids=["OpenAI", "ShareGPT"])
def test_a_tool_call_is_a_target_and_its_result_is_not(record):
    assert marked(record, plain_template(has_bos=False)) == [
        'Tools: [{"type": "function", "function": {"name": "f"}}]\nUser: q\nAssistant:'
        '[ <tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call><end>]'
        "Tool: 2\nAssistant:[ r<end>]"
    ]
    with pytest.raises(BadInput, match="here: it has tools, which the model's chat template"):
        marked(record)


def tiny(kind):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, vocab_size=258, intermediate_size=32, **sizes)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("kind", "expected"), [("llama", True), ("gpt2", True), ("bloom", False), ("mamba", False)]
)
def test_which_models_keep_packed_sequences_apart(kind, dtype, expected):
    assert is_isolating(tiny(kind).to(dtype)) == expected


def test_a_model_that_does_not_is_trained_unpacked(tmp_path, monkeypatch, notices, capsys):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setenv("RANK", "0")
    tiny("mamba").save_pretrained(tmp_path / "model")
    language.byte_tokenizer(TURNS).save_pretrained(tmp_path / "model")
    data = language.write_lines(tmp_path / "a.jsonl", [chat("q", "r")] * 5)
    recipe = load_recipe("language_model", {"model": str(tmp_path / "model"), "data": data})
    assert len(recipe.train_data) == 4 and notices[0].startswith("training without packing")
    assert "<turn>u:q<end><turn>a:«r<end>»" in capsys.readouterr().err
    assert 256 in recipe.model.generation_config.eos_token_id

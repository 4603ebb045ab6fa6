"""Bad input gets status 2 and one clear message."""

import functools
import resource

import pytest

from lockstep_client import kubeyaml
from lockstep_client.errors import UsageError
from tests.harness.jobs import load_job
from tests.harness.local import lockstep
from tests.harness.tools import ROOT

EXAMPLE = ROOT / "manifests/examples/digits.yaml"
TEXT = EXAMPLE.read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set=spec.wrokers=2"], "spec.wrokers: unknown field; did you mean workers?"),
        (["--set=spec.workers=0"], "spec.workers: should be greater than or equal to 1"),
        (["--set=spec.command=[a]"], "set exactly one of command and train"),
        (["--set=spec.workers"], "write it as path=value"),
        (["--set=spec.workers.a=1"], "spec.workers has no a"),
        (
            ["--set=spec.train=", "--set=spec.command=[absent-program]"],
            "cannot start absent-program",
        ),
        (["--files=absent"], "--files absent: not a folder"),
        ([f"--output={EXAMPLE}"], "choose another with --output"),
        (["--metrics-port=99999"], "not a port"),
    ],
)
def test_a_bad_argument(tmp_path, arguments, message):
    done = lockstep("run", EXAMPLE, *arguments, cwd=tmp_path)
    assert done.returncode == 2 and message in done.stderr
    assert len(done.stderr.splitlines()) == 1 and list(tmp_path.glob("runs/*")) == []


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "must hold one object with kind: TrainingJob, and has 0"),
        (f"{TEXT}---\n{TEXT}".encode(), "and has 2"),
        (TEXT.replace("  workers", "\tworkers").encode(), "line 7: .* indent with spaces"),
        (TEXT.replace("apiVersion: ", "apiVersion:\xa0").encode(), "line 2 has a no-break space"),
        (TEXT.replace("small", "café").encode("latin-1"), "line 1: not UTF-8"),
        (TEXT.replace("/v1", "/v2").encode(), "apiVersion must be lockstep.dev/v1"),
        (TEXT.replace("name: digits", "name: ../x").encode(), "metadata.name must be"),
        (
            TEXT.replace("name: digits", "name: a\n  lables: {}").encode(),
            "metadata.lables: unknown",
        ),
        (f"{TEXT}workers: 2".encode(), "does it belong under spec"),
        (f"{TEXT}  env: [{{name: A, value: 1}}]".encode(), r"env\[0\].value: .* put it in quotes"),
        (b"a: &a [*a]", "nested too deeply"),
        (b"a: !!python/object/apply:os.getpid []", "not valid YAML"),
    ],
)
def test_a_bad_file(tmp_path, content, message):
    (tmp_path / "job.yaml").write_bytes(content)
    with pytest.raises(UsageError, match=f"job.yaml.*{message}"):
        load_job(str(tmp_path / "job.yaml"))


def test_a_spec_that_the_operator_finds_too_deep_is_refused_here_too():
    with pytest.raises(UsageError, match="more than 64 levels"):
        load_job(str(EXAMPLE), ["spec.train.params.a=" + "[" * 70 + "]" * 70])


def _doubling(merge):
    uses = "{{<<: [*a{0}, *a{0}]}}" if merge else "[*a{0}, *a{0}]"
    return "a0: &a0 {x: 1}\n" + "".join(
        f"a{n + 1}: &a{n + 1} {uses.format(n)}\n" for n in range(60)
    )


OVERSIZED = {
    "NUL in env": (f'{TEXT}  env: [{{name: A, value: "a\\0"}}]', r"env[0].value: holds"),
    "NUL in command": (f'{TEXT}  command: [a, "\\0"]', r"command[1]: holds the character '\x00'"),
    "hexadecimal": (f"{TEXT}  backoffLimit: 0x{'f' * 100_000}", "backoffLimit: should be a valid"),
    "tagged": (f"{TEXT}  backoffLimit: !!int 0x{'f' * 100_000}", "400 digits"),
    "aliased string": (
        f"{TEXT}  command: [&a {'x' * 900_000}{', *a' * 20_000}]",
        "3 MiB of text at most",
    ),
    "aliased lists": (_doubling(merge=False), "200000 values"),
    "merge keys": (_doubling(merge=True), "200000 values"),
    "many values": ("[" + "1," * 1_500_000 + "]", "200000 values"),
    "many JSON values": ('{"a": [' + "1," * 1_500_000 + "1]}", "200000 values"),
    "many documents": ("---\n" * 700_000, "200000 values"),
    "deep": ("[" * 3_000_000, "nest"),
    "long key": (f"{TEXT}  ? {'k' * 2_000_000}\n  : 1", "unknown field"),
    "surrogate": (
        '{"kind": "TrainingJob", "apiVersion": "lockstep.dev/v1", "metadata":'
        ' {"name": "a"}, "spec": {"command": ["\\ud800"]}}',
        "command[0]: holds",
    ),
}


@pytest.mark.parametrize("name", OVERSIZED)
def test_an_oversized_or_unusable_value_is_refused_in_little_memory(tmp_path, name):
    text, message = OVERSIZED[name]
    (tmp_path / "job.yaml").write_text(text)
    cap = functools.partial(resource.setrlimit, resource.RLIMIT_AS, (2**30, 2**30))
    done = lockstep("run", "job.yaml", cwd=tmp_path, preexec_fn=cap)
    assert done.returncode == 2 and message in done.stderr
    assert len(done.stderr.splitlines()) == 1 and len(done.stderr) < 1000


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("spec: {a: 1}\nkind: x\nspec: {a: 2}", "f, line 3: spec is also set on line 1"),
        ("spec:\n  a: 1\n  'a': 2", "f, line 3: a is also set on line 2"),
        (
            '{"spec": {"b": "\\ud83d\\ude00",\n\t"a": 1,\n\t"a": 2}}',
            "line 3: a is also set on line 2",
        ),
        ("base: &b {a: 1}\nspec: {<<: *b, a: 2}", ""),
    ],
)
def test_a_key_that_is_set_twice_is_named_with_its_lines(capsys, text, warning):
    assert kubeyaml.parse(text, "f")[0]["spec"]["a"] == 2
    said = capsys.readouterr().err
    assert warning in said and bool(said) == bool(warning)

"""Bad input gets status 2 and one clear message."""

import pytest

from lockstep_cli.errors import UsageError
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


def test_files_come_from_a_folder_without_what_is_not_source(tmp_path):
    names = "a.py pkg/b.py .env .git/config __pycache__/a.txt venv/pyvenv.cfg"
    names += " runs/a/.writers/x runs/a/run.json runs/a-20260102-030405/log.csv"
    for name in names.split():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(b"text\r\n")
    (tmp_path / "weights.pt").write_bytes(bytes(300_000))
    assert load_job(str(EXAMPLE), folder=tmp_path).spec.files == {
        "a.py": "text\r\n",
        "pkg/b.py": "text\r\n",
    }
    (tmp_path / "data.csv").write_text("1" * 300_000)
    with pytest.raises(UsageError, match=r"data\.csv does not fit"):
        load_job(str(EXAMPLE), folder=tmp_path)


def test_a_spec_that_the_operator_finds_too_deep_is_refused_here_too():
    with pytest.raises(UsageError, match="more than 64 levels"):
        load_job(str(EXAMPLE), ["spec.train.params.a=" + "[" * 70 + "]" * 70])

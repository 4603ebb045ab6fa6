"""Which files of a folder go with a job, and what the user is told about the others."""

import os
import random
import subprocess
import zipfile

import pytest

from lockstep_api.project import checksum
from lockstep_client import requirements, snapshot
from lockstep_client.errors import UsageError
from lockstep_client.files import Project
from tests.harness.projects import write_tree

NOISE = random.Random(0).randbytes(300_000)


def test_what_is_not_source_is_left_out_and_listed(tmp_path):
    names = "a.py pkg/b.py .env .git/config __pycache__/a.txt venv/pyvenv.cfg .root"
    names += " runs/a/.writers/x runs/a/run.json runs/a-20260102-030405/log.csv data/x.csv"
    names += " env/conda-meta/history"
    (tmp_path / "empty").mkdir()
    write_tree(tmp_path, dict.fromkeys(names.split(), "") | {".gitignore": "data/\n!.root\n"})
    os.mkfifo(tmp_path / "pipe")
    project = Project(tmp_path, is_named=False)
    assert sorted(project.files) == [".root", "a.py", "pkg/b.py"]
    assert sorted(project.notices()) == [
        "left out because they are broken links or special files: pipe",
        "left out because they are caches, virtual environments or runs:"
        " __pycache__/, env/, runs/a/, runs/a-20260102-030405/, venv/",
        "left out because they are empty (to include one, put a .gitkeep file in it): empty/",
        "left out because they are hidden (to send one, name it in --include):"
        " .env, .git/, .gitignore",
        "left out because they are in .gitignore (to send one, name it in --include): data/",
    ]


RULES = {
    "as typed": {
        ".gitignore": b"\xef\xbb\xbf*.log\r\n!keep.log\r\n# caf\xe9\r\n/top.txt\r\nbuild/\r\nout/",
        "src/.gitignore": "!a.log\n/b.tmp  \ndoc/**/b.md\n\\#x\n!\nbroken\\\n[!a-k]ocal.cf[g]\n[\n",
        ".git/info/exclude": "c.md\n",
    },
    "allow-list": {".gitignore": "*\n!*/\n!*.md\n"},
    "one folder": {".gitignore": "/*\n!/src\n"},
    "contents": {".gitignore": "src/**\n!src/a.log\n!src/**/\n!src/**/*.md\n"},
    "folder taken back": {".gitignore": "*.tmp\ndeep\n", "src/.gitignore": "!deep/\n"},
}


@pytest.mark.parametrize("folder", [".", "src"])
@pytest.mark.parametrize("rules", RULES)
def test_the_same_files_are_ignored_as_by_git(tmp_path, folder, rules):
    names = "a.log keep.log top.txt src/top.txt src/a.log src/b.tmp src/deep/b.tmp src/local.cfg"
    names += " build/x src/build/keep.log src/out src/doc/a/b.md src/doc/c.md src/#x src/deep/d"
    names += " src/build/tracked.log src/.env src/.checkpoints/a.md"
    write_tree(tmp_path, dict.fromkeys(names.split(), ""))
    subprocess.run("git init -q; git add src/build/tracked.log", shell=True, cwd=tmp_path)
    write_tree(tmp_path, RULES[rules])
    command = ["git", "-c", "core.excludesFile=", "ls-files", "-co", "--exclude-standard"]
    theirs = subprocess.check_output(command, cwd=tmp_path / folder, text=True).split()
    ours = Project(tmp_path / folder, is_named=False).files
    assert sorted(ours) == sorted(name for name in theirs if "/." not in f"/{name}")


def test_a_project_in_an_ignored_folder_keeps_the_repositorys_other_rules(tmp_path):
    files = {
        ".git/HEAD": "",
        ".gitignore": "scratch/\n*.key",
        "scratch/a.py": "",
        "scratch/a.key": "",
    }
    assert list(Project(write_tree(tmp_path, files) / "scratch", is_named=False).files) == ["a.py"]


def test_a_project_that_a_pod_writes_to_is_no_read_only_mount(tmp_path):
    project = Project(write_tree(tmp_path / "a", {"src/a.py": ""}), is_named=True)
    assert snapshot.take(project, {}, tmp_path, is_built=True).archive
    project = Project(write_tree(tmp_path / "b", {"logs/.gitkeep": ""}), is_named=True)
    assert snapshot.take(project, {}, tmp_path).archive


def test_no_link_leads_out_of_the_project_unannounced(tmp_path):
    write_tree(tmp_path, {"outside/notes": "s", "project/lib/a.py": "a"})
    links = {"file": "../outside/notes", "folder": "../outside", "alias": "lib", "lib/up": ".."}
    for name, target in links.items():
        (tmp_path / "project" / name).symlink_to(target)
    project = Project(tmp_path / "project", is_named=False)
    assert sorted(project.files) == ["alias/a.py", "file", "lib/a.py"]
    assert sorted(project.notices()) == [
        f"included from outside the project, through a link: file -> {tmp_path}/outside/notes",
        "left out because they are links to a folder above them: alias/up/, lib/up/",
        "left out because they are links to folders outside the project: folder/",
    ]


def test_an_ignored_file_goes_only_if_it_is_asked_for_by_name(tmp_path):
    files = {"a.py": "a\r\n", "gen/version.py": "1", "gen/notes.txt": "", "data/a.txt": "2"}
    write_tree(tmp_path, files | {"data/id_rsa": "", ".gitignore": "gen/\ndata/"})
    assert list(Project(tmp_path, is_named=True).files) == ["a.py"]
    project = Project(tmp_path, is_named=True, included=["gen/version.py", "./data/"])
    taken = snapshot.take(project, {"a.py": "old", "own.py": "own"}, tmp_path)
    expected = {"a.py": "a\r\n", "gen/version.py": "1", "data/a.txt": "2", "own.py": "own"}
    assert taken.fields() == {"files": expected}
    assert project.contents() == "3 files: a.py, data/a.txt, gen/version.py"
    with pytest.raises(UsageError, match="--include absent: name a file or a folder in"):
        Project(tmp_path, is_named=True, included=["absent"])


CREDENTIALS = {
    **dict.fromkeys(
        ["id_rsa", "server.pem", "service-account.json", "kubeconfig", "prod.env"], "x"
    ),
    **dict.fromkeys(["token.txt", "conf/secrets.yaml", "conf/tls.KEY", "hf_token"], "x"),
    **dict.fromkeys(["secrets.prod.yaml", "secrets/db.txt", "prod.env.bak", "wandb_key.txt"], "x"),
    "rootkey.csv": "AKIA" + "A" * 16,
    "deploy": "-----BEGIN OPENSSH PRIVATE KEY-----\n",
    "project-4f2a.json": '{\r\n  "type": "service_account"}',
    "cluster.yaml": "kind: Config\ncurrent-context: prod\n",
    "login.txt": "hf_" + "a" * 34,
}
HARMLESS = {
    **dict.fromkeys(["id_rsa.pub", "tokenizer.json", "tokens.txt", "secrets.py", "env.yaml"], "x"),
    **dict.fromkeys(["special_tokens_map.json", "keys.json", "kubeconfig.md"], "x"),
    "config.yaml": "eos_token: x\nkind: SecretSauce\n",
    "train.py": 'PREFIX = "-----BEGIN PRIVATE KEY-----"',
}


@pytest.mark.parametrize("is_named", [False, True])
def test_credentials_are_left_out_and_named_unless_asked_for(tmp_path, is_named):
    write_tree(tmp_path, CREDENTIALS | HARMLESS)
    subprocess.run("git init -q; git add .", shell=True, cwd=tmp_path, check=True)
    project = Project(tmp_path, is_named=is_named)
    assert project.files.keys() == HARMLESS.keys()
    (notice,) = (one for one in project.notices() if "credentials" in one)
    assert set(notice.rpartition(": ")[2].split(", ")) == CREDENTIALS.keys()
    assert "server.pem" in Project(tmp_path, is_named=is_named, included=["server.pem"]).files


def test_a_file_that_is_asked_for_brings_none_of_its_neighbours(tmp_path):
    names = "out/.writers/a out/model.pt out/large.pt env/pyvenv.cfg env/a.py .conf/a .conf/b"
    write_tree(tmp_path, dict.fromkeys(names.split(), ""))
    wanted = [".conf/a", "env/a.py", "out/model.pt"]
    assert sorted(Project(tmp_path, is_named=False, included=wanted).files) == wanted


def test_a_link_does_not_bring_in_what_is_left_out(tmp_path):
    inside = {".env": "", ".conf/a": "", "out/a": "", "a.py": "", ".gitignore": "out"}
    folder = write_tree(tmp_path / "project", inside)
    write_tree(tmp_path, {".aws/config": "", "keys/id_rsa": ""})
    targets = ".env", ".conf", "out/a", "../.aws/config", "../keys/id_rsa", "a.py"
    for number, target in enumerate(targets):
        (folder / f"link{number}").symlink_to(target)
    project = Project(folder, is_named=True)
    assert sorted(project.files) == ["a.py", "link5"]
    assert project.notices()[-1].endswith("link0, link1/a, link2, link3, link4")


@pytest.mark.parametrize(
    ("files", "is_inline"),
    [
        ({"logo.png": b"\x89PNG\0"}, True),
        ({"latin.txt": b"caf\xe9"}, True),
        ({"café (copy) $HOME.py": b""}, True),
        ({f"{n}.py": b"" for n in range(101)}, True),
        ({"long.csv": b"1" * 300_000}, True),
        ({"weights.pt": NOISE}, False),
    ],
    ids=["binary", "not UTF-8", "odd name", "many", "long", "large"],
)
def test_what_does_not_fit_in_files_is_archived_whole(tmp_path, files, is_inline):
    folder = write_tree(tmp_path / "project", files)
    taken = snapshot.take(Project(folder, is_named=True), {"own.py": "own"}, tmp_path)
    with zipfile.ZipFile(taken.archive) as archive:
        assert {name: archive.read(name) for name in archive.namelist()} == files | {
            "own.py": b"own"
        }
    code = taken.fields()["code"]
    assert ("archive" in code) == is_inline
    os.utime(folder / next(iter(files)), (0, 0))
    again = snapshot.take(Project(folder, is_named=True), {"own.py": "own"}, tmp_path)
    assert checksum(again.archive) == code["sha256"]


def test_a_project_over_the_limit_is_refused_with_what_makes_it_large(tmp_path):
    write_tree(tmp_path, {"a.py": "a", "data/x.bin": b""})
    os.truncate(tmp_path / "data/x.bin", 501 * 10**6)
    project = Project(tmp_path, is_named=True)
    with pytest.raises(snapshot.TooLarge, match=r"may have 500 MB .* data/ \(501.0 MB\)") as error:
        snapshot.take(project, {}, tmp_path)
    text, warning = snapshot.take_text_instead(project, {}, error.value)
    assert text.files == {"a.py": "a"} and "and not data/x.bin" in warning


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_requirements_are_read_as_pip_reads_them(tmp_path, encoding):
    text = (
        "# café\r\n\r\npeft>=0.13  # adapters\r\n-r more/base.txt\r\n-e .\r\nLockstep[llm]\r\n"
        "-e git+https://example.org/l.git#egg=lockstep\r\n-e ../lib\r\n"
        "six==1.16.0 \\\r\n    --hash=sha256:00\r\n    # via nothing\r\nlockstep-extras\r\n"
        "a @ https://example.org/a.zip#sha256=00\r\n-f ${WHEELS}\r\n--find-links=https://a.org\r\n"
    )
    write_tree(
        tmp_path, {"requirements.txt": text.encode(encoding), "more/base.txt": "-c pins.txt\nb"}
    )
    lines, notices = requirements.read(tmp_path / "requirements.txt", tmp_path)
    assert lines == [
        "peft>=0.13",
        "-c more/pins.txt",
        "b",
        "-e .",
        "-e ../lib",
        "six==1.16.0 --hash=sha256:00",
        "lockstep-extras",
        "a @ https://example.org/a.zip#sha256=00",
        "-f ${WHEELS}",
        "--find-links=https://a.org",
    ]
    assert notices[1].endswith("skipped: Lockstep[llm]")
    assert notices[3:] == [
        "warning: requirements.txt names a path outside the project, which pods may lack: -e ../lib"
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"-r absent.txt", "absent.txt: No such file"),
        (b"-r ./requirements.txt", "includes itself"),
        (b"a\n# caf\xe9", "line 2: not UTF-8"),
    ],
)
def test_a_bad_requirements_file_is_named(tmp_path, content, message):
    write_tree(tmp_path, {"requirements.txt": content})
    with pytest.raises(UsageError, match=message):
        requirements.read(tmp_path / "requirements.txt", tmp_path)

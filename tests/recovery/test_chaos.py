import pytest

from tests.harness import chaos


@pytest.mark.parametrize("recovery", ["inPlace", "handover"])
def test_every_kind_of_fault_leaves_the_weights_of_an_uninterrupted_run(start, tmp_path, recovery):
    faults, steps = chaos.every_kind(recovery)
    uninterrupted = start(chaos.spec(steps, workers=1)).finish()
    spec, folder = chaos.spec(steps, recovery=recovery), tmp_path / "faults"
    chaos.check(
        start(spec, env=chaos.arm(folder, faults)).finish(), uninterrupted, folder, recovery
    )


def test_a_step_that_a_successor_does_again_counts_as_redone(tmp_path):
    commits = [(1, 1), (1, 2), (1, 3), (2, 2), (2, 3), (3, 3)]
    lines = [f"{pid} {step} {at} 0\n" for at, (pid, step) in enumerate(commits)]
    (tmp_path / "commits").write_text("".join(lines))
    (tmp_path / "struck").write_text("1 3 2.5 0\n2 3 4.5 0\n")
    assert chaos.redone(tmp_path) == [2]

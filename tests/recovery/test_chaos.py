from tests.harness import chaos
from tests.harness.local import same_bits


def test_every_kind_of_fault_leaves_the_bits_of_a_calm_run(start, tmp_path):
    faults, steps = chaos.plan(seed=0, faults=sum(map(len, chaos.KINDS)))
    calm = start(chaos.spec(steps, workers=1)).finish()
    wild = start(chaos.spec(steps), env=chaos.arm(tmp_path / "faults", faults)).finish()

    assert chaos.fired(tmp_path / "faults") == len(faults)
    assert same_bits(wild.weights(), calm.weights())
    assert same_bits(wild.weights("best.pt"), calm.weights("best.pt"))
    assert chaos.redone(tmp_path / "faults") == []
    assert "resuming" not in wild.log

    def evaluations(run):
        return [entry for entry in run.history() if "validationSamples" in entry]

    assert evaluations(wild) == evaluations(calm)

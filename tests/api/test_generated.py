import pytest

from scripts.generate import FILES
from tests.harness.tools import ROOT


@pytest.mark.parametrize("name", FILES)
def test_generated_files_are_fresh(name):
    assert (ROOT / name).read_text() == FILES[name](), "run `make generate`"

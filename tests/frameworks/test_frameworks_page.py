"""The samples in docs/frameworks.md."""

import pytest

from samples import assert_runs_as_shown, samples_of
from servers import ROOT

SAMPLES = samples_of([ROOT / "docs/frameworks.md"])


@pytest.mark.parametrize(("kind", "code"), SAMPLES.values(), ids=SAMPLES)
def test_a_sample(server, tmp_path, kind, code):
    assert_runs_as_shown(kind, code, server, tmp_path)

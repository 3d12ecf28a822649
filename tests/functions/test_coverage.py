"""Every function that can be traced has a case here, and is in the manual."""

import runpy
from importlib import import_module
from pathlib import Path

import numpy as np

from gradserve.tracing import values
from gradserve.tracing.capture import capture_run
from servers import ROOT

GENERATOR = runpy.run_path(ROOT / "docs/generate.py")


def test_every_rule_is_reached_by_a_case(monkeypatch):
    reached, follow = set(), values._follow
    monkeypatch.setattr(values, "_follow", lambda *call: reached.add(call[0]) or follow(*call))
    for path in Path(__file__).parent.glob("test_*.py"):
        for function, *arrays in getattr(import_module(path.stem), "CASES", {}).values():
            capture_run(function, list(map(np.asarray, arrays)), False)
    missed = map(GENERATOR["title"], values.RULES.keys() - reached)
    assert sorted(each for each in missed if "." in each) == []


def test_the_manuals_tables_are_the_codes():
    for path, text in GENERATOR["pages"]().items():
        assert path.read_text() == text, "run `make generate`"

"""Whole programs from several fields, with only their imports changed.

Each is held to itself on plain NumPy and SciPy: its value, and central differences.
"""

import re
from pathlib import Path

import numpy as np
import optree
import pytest

from gradserve import value_and_grad

PROGRAMS = sorted(Path(__file__).with_name("programs").glob("*.py"))


def loaded(source):
    exec(source, names := {})
    return names


def with_imports_changed(source):
    source = source.replace("import numpy as", "import gradserve.numpy as")
    source = re.sub(
        r"^import (scipy\.\w+)$",
        r"import gradserve.\1, gradserve.scipy as scipy",
        source,
        flags=re.M,
    )
    return re.sub(r"^from scipy", "from gradserve.scipy", source, flags=re.M)


@pytest.mark.parametrize("path", PROGRAMS, ids=lambda path: path.stem)
def test_a_program(client, path):
    plain, changed = loaded(path.read_text()), loaded(with_imports_changed(path.read_text()))
    params, *data = plain["arguments"](rng := np.random.default_rng(0))
    expected = plain["objective"](params, *data)
    assert changed["objective"](params, *data) == expected

    way = optree.tree_map(lambda each: rng.normal(size=each.shape), params)
    up, down = (
        plain["objective"](optree.tree_map(lambda x, v, h=h: x + h * v, params, way), *data)
        for h in (1e-6, -1e-6)
    )
    for value, gradient in (
        client.value_and_grad(changed["objective"])(params, *data),
        client.run(lambda x: value_and_grad(changed["objective"])(x, *data), params),
    ):
        slope = sum(optree.tree_leaves(optree.tree_map(np.vdot, gradient, way)))
        assert value == pytest.approx(expected, 1e-11)
        assert slope == pytest.approx((up - down) / 2e-6, 1e-6)

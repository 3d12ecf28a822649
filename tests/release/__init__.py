"""Holds today's code to what each release did. `python -m release.record` writes the records."""

import json
import os
import subprocess
from pathlib import Path

from servers import ROOT

HERE = Path(__file__).parent
# Each has a folder of records, named after its commit.
RELEASES = sorted(path.parent.name for path in HERE.glob("*/surface.json"))


def recorded(release, name):
    text = (HERE / release / name).read_text()
    return list(map(json.loads, text.splitlines())) if name.endswith("l") else json.loads(text)


def unpack(release, folder):
    """Takes a release out of git. Returns the environment in which Python imports that code."""
    archive = subprocess.check_output(["git", "archive", release], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    roots = sorted({str(path.parent) for path in Path(folder).glob("*/gradserve*")})
    inherited = filter(None, [os.environ.get("PYTHONPATH")])
    return {"PYTHONPATH": os.pathsep.join([*roots, *inherited])}

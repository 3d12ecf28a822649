"""Records a release from its own code.

In tests/, run: PYTHONPATH=support python -m release.record COMMIT

It needs the `frameworks` extra. A release is recorded once, and its folder is never edited.
"""

import json
import os
import subprocess
import sys
from contextlib import chdir
from tempfile import TemporaryDirectory

import httpx

import gradserve
from release import HERE, exchanges, stored, surface, unpack
from servers import ROOT, running_server


def write(folder):
    assert not gradserve.__file__.startswith(str(ROOT)), "this is not the release's code"
    folder.mkdir()
    with TemporaryDirectory() as scratch, chdir(scratch):
        ref = stored.write(folder)
    with running_server("--device=cpu") as server:
        described = {
            "python": surface.python_names(surface.MODULES),
            "adapters": surface.python_names(surface.ADAPTERS),
            "commands": surface.commands(),
            "service": surface.service(server),
            "pickled ref": ref,
        }
        with httpx.Client(base_url=server.url, timeout=120) as http:
            lines = [json.dumps(each, separators=",:") for each in exchanges.record(http)]
    (folder / "surface.json").write_text(json.dumps(described, separators=",:") + "\n")
    (folder / "exchanges.jsonl").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    commit, *is_inside = sys.argv[1:]
    if is_inside:
        write(HERE / commit)
    else:
        with TemporaryDirectory() as source:
            command = [sys.executable, "-m", "release.record", commit, "inside"]
            subprocess.run(command, env=os.environ | unpack(commit, source), check=True)

"""The examples, run as a user would."""

import re
import subprocess
import sys

from servers import ROOT


def output_of(name, *arguments):
    command = [sys.executable, ROOT / "examples" / name, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=300)


def test_fitting_the_book(server, tmp_path):
    done = output_of(
        "fit_book.py", f"--url={server.url}", "--loans=300", f"--plot={tmp_path}/a.png"
    )
    assert done.stdout == "fitted shift 0.700, true shift 0.700\n"
    assert "30/30" in done.stderr
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_volume_rendering(server):
    text = output_of("render_volume.py", f"--url={server.url}", "--rays=200").stdout
    assert "finite: True" in text
    assert "the largest is 0.0\n" in text
    assert re.search(r"opaque sample (\S+), by differences \1\n", text)


def test_without_the_client(server):
    assert output_of("no_sdk.py", server.url).stdout == "1.0 171.0 0.0 0.0\n"

"""The examples, run as a user would."""

import re
import runpy
import subprocess
import sys

import numpy as np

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


def test_standard_errors(server):
    lines = output_of("standard_errors.py", f"--url={server.url}", "--patients=5000").stdout
    assert "successfully" in lines
    estimates, errors, _ = np.array([each.split()[-3:] for each in lines.splitlines()[2:]], float).T

    # The score and the information of this model, worked out on paper.
    covariates, log_time, has_died = runpy.run_path(ROOT / "examples/standard_errors.py")[
        "simulate"
    ](5000)
    slopes = np.column_stack([np.exp(estimates[0]) * log_time, covariates])
    hazards = np.exp(covariates @ estimates[1:] + slopes[:, 0])
    score, information = slopes.T @ (has_died - hazards), slopes.T @ (slopes * hazards[:, None])
    information[0, 0] -= score[0]
    score[0] += has_died.sum()
    assert np.abs(np.linalg.solve(information, score)).max() < 2e-5
    np.testing.assert_allclose(errors, np.sqrt(np.diag(np.linalg.inv(information))), 1e-3)


def test_training_a_network(server):
    arguments = "train_network.py", f"--url={server.url}", "--cases=20000", "--steps=400"
    before = server.metrics().get("requests_total ok call_program", 0)
    accuracy = re.fullmatch(r"accuracy on new cases: (\S+)%\n", output_of(*arguments).stdout)[1]
    # Guessing would be right for a third of them.
    assert float(accuracy) > 90
    assert server.metrics()["requests_total ok call_program"] == before + 400

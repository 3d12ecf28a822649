"""Short seeded runs of both fuzzers. FUZZ_RUNS and FUZZ_EXAMPLES make them longer."""

import os
import subprocess
import sys

import psutil
import pytest

from servers import ROOT, running_server

pytestmark = pytest.mark.stress

CHECKS = [
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_headers_conformance",
    "response_schema_conformance",
]


def run(folder, *arguments):
    # Through a shell that stays, or libFuzzer would take this process's peak memory for its own.
    command = ["sh", "-c", '"$@"; exit $?', "sh", sys.executable, *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    print(done.stdout[-6000:], done.stderr[-3000:])
    assert done.returncode == 0
    return done


def test_atheris_on_the_request_path(tmp_path):
    pytest.importorskip("atheris")
    runs = os.environ.get("FUZZ_RUNS", "10000")
    done = run(tmp_path, ROOT / "tests/support/fuzz_requests.py", "-seed=1", f"-runs={runs}")
    assert f"Done {runs} runs" in done.stderr


def test_schemathesis_on_the_spec(tmp_path):
    budgets = ["--max-host-bytes=64MiB", "--max-device-bytes=64MiB"]
    with running_server("--device=cpu", *budgets, env={"NUMBA_NUM_THREADS": "2"}) as server:
        if sys.platform == "linux":
            psutil.Process(server.process.pid).rlimit(psutil.RLIMIT_DATA, (2**31, 2**31))
        server.await_metrics({"ready": 1})
        run(
            tmp_path,
            *("-m", "schemathesis.cli", "run", f"{server.url}/openapi.json", "--seed=1"),
            *("--phases=examples,fuzzing", "--checks", ",".join(CHECKS), "--request-timeout=60"),
            *(
                "--max-examples",
                os.environ.get("FUZZ_EXAMPLES", "15"),
                "--suppress-health-check=all",
            ),
        )
        server.await_idle()
        assert not server.records("request failed")

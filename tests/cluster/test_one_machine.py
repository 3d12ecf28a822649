"""`gradserve cluster` on a Ray of its own, and the manifest for KubeRay."""

import os
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
import trustme
import yaml

from clusters import check_isolated, running_cluster
from gradserve import Client
from gradserve_service.cluster.variables import BY_INGRESS
from servers import (
    COMMAND,
    ROOT,
    answer_on,
    assert_own_answer,
    eventually,
    gradients,
    tagged,
    tagged_body,
)


def test_it_shows_no_control_port_and_drains():
    before = set(psutil.pids())
    with running_cluster() as server:
        assert_own_answer(Client(server.url), 1)
        # Ray looks for the machine's own address only if it means to listen on it.
        assert "external connectivity" not in server.log
        listening = [each for each in psutil.net_connections() if each.status == "LISTEN"]
        assert 8265 not in {each.laddr.port for each in listening}
        wide = [each for each in listening if "127.0.0.1" not in each.laddr.ip]
        # Ray gives no way to bind these two, and guards both with its token.
        owners = sorted(psutil.Process(each.pid).name().split(":")[2] for each in wide)
        assert owners == ["HAProxyManager", "ServeReplica"]
        assert httpx.get("http://127.0.0.1:9101/metrics").status_code == 401
        with server.begin("cumprod", body := tagged_body(2), 100_000) as uploading:
            server.await_metrics({"in_flight": 1})
            server.process.terminate()
            time.sleep(3)
            uploading.sendall(body[100_000:])
            assert (gradients(answer_on(uploading))["x_grad"] == tagged(2, 1)[2]).all()
        server.process.wait(120)
    assert server.process.returncode == 0

    def running():
        return [
            p
            for p in psutil.process_iter(["status"])
            if p.pid not in before and p.info["status"] != "zombie"
        ]

    eventually(lambda: not running(), running)


def count_replicas():
    return sum("ServeReplica" in each.info["name"] for each in psutil.process_iter(["name"]))


def test_tls_and_scaling_up_through_the_proxy(tmp_path):
    authority, flags = trustme.CA(), ["--ingress=proxy", "--min-replicas=1", "--max-replicas=2"]
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        tmp_path / "own.pem"
    )
    with running_cluster(*flags, f"--tls-cert={tmp_path}/own.pem") as server:
        client, has_grown = (
            Client(server.url.replace("http", "https"), tls=tmp_path / "ca.pem"),
            threading.Event(),
        )

        def load(tag):
            for _ in range(20_000):
                assert_own_answer(client, tag, 10)
                if has_grown.is_set():
                    return

        with ThreadPoolExecutor(24) as threads:
            calls = threads.map(load, range(24))
            try:
                eventually(lambda: count_replicas() == 2)
            finally:
                has_grown.set()
            list(calls)


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        ("--host=192.0.2.1", "--allow-no-keys"),
        ("--min-replicas=9999", "this machine has"),
        ("--port=0", "--port"),
        ("--min-replicas=3 --max-replicas=2", "--max-replicas is 2"),
        ("--device=cuda:1", "Ray picks"),
    ],
)
def test_a_bad_setting_is_named(flags, says):
    assert_does_not_start(flags, says)


def assert_does_not_start(flags, says):
    check_isolated()
    done = subprocess.run(
        [*COMMAND, "cluster", *flags.split()], capture_output=True, text=True, timeout=120
    )
    assert (done.returncode, says in done.stderr, "Traceback" in done.stderr) == (1, True, False)


@pytest.mark.parametrize("port", [8000, 9101, 8404])
def test_a_taken_port_is_named(port):
    check_isolated()
    with socket.create_server(("127.0.0.1", port)):
        assert_does_not_start("", f"cannot use port {port}")


def test_the_manifest_builds_the_commands_application(tmp_path):
    check_isolated()
    service, *_ = yaml.safe_load_all((ROOT / "deploy/rayservice.yaml").read_text())
    (head,) = service["spec"]["rayClusterConfig"]["headGroupSpec"]["template"]["spec"]["containers"]
    env = {each["name"]: each.get("value", "a-key") for each in head["env"]}
    assert env.items() >= BY_INGRESS["direct"].items()
    code = f"""
import ray, yaml
from ray import serve
from ray.serve.schema import ServeDeploySchema
from gradserve import Client
config = ServeDeploySchema(**yaml.safe_load({service["spec"]["serveConfigV2"]!r}))
module, name = config.applications[0].import_path.split(":")
ray.init(include_dashboard=False)
serve.start(http_options={{"host": "127.0.0.1", "port": config.http_options.port}})
serve.run(getattr(__import__(module, fromlist=[name]), name)({{}}))
print("gradient", Client(api_key="a-key").cumprod_grad([3, 0, 5], [1, 1, 1], axis=0))
serve.shutdown()
"""
    env |= {"GRADSERVE_DEVICE": "cpu", "GRADSERVE_WARM": "none"}
    env |= {"GRADSERVE_OWNER_KEYS": "ann=another-key", "GRADSERVE_DATA_DIR": str(tmp_path)}
    printed = subprocess.check_output(
        [sys.executable, "-c", code], env=os.environ | env, timeout=240
    )
    assert b"gradient [ 1. 18.  0.]" in printed

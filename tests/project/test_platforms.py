"""The machines that gradserve is set up on: drivers, cgroups, Kubernetes and Windows."""

import os
import re
import subprocess
import sys

import pytest
import yaml

from gateways import program
from gradserve_kernels.runtime import machine
from gradserve_service.cli import serve
from servers import ROOT

GIB = 2**30


@pytest.mark.parametrize(
    ("banner", "extra"),
    [
        ("| NVIDIA-SMI 550.54  Driver Version: 550.54  CUDA Version: 12.4 |", "cuda12"),
        ("| NVIDIA-SMI 580.159  Driver Version: 580.159  CUDA Version: 13.0 |", "cuda13"),
        ("| NVIDIA-SMI 610.43  KMD Version: 610.43  CUDA UMD Version: 13.3 |", "cuda13"),
        ("NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver.", None),
    ],
)
def test_make_installs_for_the_driver(tmp_path, banner, extra):
    (fake := tmp_path / "nvidia-smi").write_text(f'#!/bin/sh\necho "{banner}"\n')
    fake.chmod(0o755)
    command = [program("make"), "--dry-run", "serve", f"VENV={tmp_path}/venv"]
    env = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    printed = subprocess.check_output(command, cwd=ROOT, env=env, text=True)
    assert [name for name in ("cuda12", "cuda13") if f"[{name}]" in printed] == [extra] * bool(
        extra
    )


CGROUPS = {
    "systemd, with the limits on a slice above": (
        "0::/team.slice/gradserve.service",
        {
            "team.slice/memory.max": GIB,
            "team.slice/cpu.max": "250000 100000",
            "team.slice/gradserve.service/memory.max": "max",
            "team.slice/gradserve.service/memory.high": 2 * GIB,
            "team.slice/gradserve.service/cpu.max": "max 100000",
            "other.slice/memory.max": 1,
        },
        (3, GIB),
    ),
    "Slurm, on version 1": (
        "4:memory:/slurm/job_7/step_0\n3:cpu,cpuacct:/slurm/job_7\n1:name=systemd:/",
        {
            "memory/memory.limit_in_bytes": 2**63 - 4096,
            "memory/slurm/job_7/memory.limit_in_bytes": GIB,
            "cpu/cpu.cfs_quota_us": -1,
            "cpu/cpu.cfs_period_us": 100000,
            "cpu/slurm/job_7/cpu.cfs_quota_us": 50000,
            "cpu/slurm/job_7/cpu.cfs_period_us": 100000,
        },
        (1, GIB),
    ),
    "a container, whose own group is mounted as the root": (
        "0::/docker/3f9c",
        {"memory.max": GIB // 2, "cpu.max": "400000 100000"},
        (4, GIB // 2),
    ),
    "no limits": ("0::/", {}, (64, 8 * GIB)),
}


@pytest.mark.parametrize(("membership", "files", "limits"), CGROUPS.values(), ids=CGROUPS)
def test_limits_are_found_in_any_cgroup(tmp_path, monkeypatch, membership, files, limits):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(64), raising=False)
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 2**21, "SC_PAGE_SIZE": 4096}.get)
    assert (machine.usable_cores(), machine.usable_memory()) == limits


def test_the_limits_set_the_threads_and_the_budgets():
    code = """
from gradserve_kernels.runtime import machine
machine.usable_cores, machine.usable_memory = lambda: 1, lambda: 4000 * 2**20
from gradserve_service.service import Service, Settings
from gradserve_kernels.runtime.cpu.threads import THREADS
import threadpoolctl
budget = Service(Settings("cpu")).settings.max_host_bytes
print(budget >> 20, THREADS, max(each["num_threads"] for each in threadpoolctl.threadpool_info()))
"""
    env = {name: value for name, value in os.environ.items() if name != "NUMBA_NUM_THREADS"}
    assert subprocess.check_output([sys.executable, "-c", code], env=env) == b"1000 1 1\n"


@pytest.mark.parametrize(("variable", "port"), [("tcp://10.0.0.7:80", 8000), ("9000", 9000)])
def test_the_port_that_kubernetes_injects_is_not_a_setting(monkeypatch, variable, port):
    monkeypatch.setenv("GRADSERVE_PORT", variable)
    assert serve.make_context("serve", []).params["port"] == port


def test_the_image_finds_gkes_driver_and_prometheus_reaches_rays_metrics():
    assert "LD_LIBRARY_PATH=/usr/local/nvidia/lib64" in (ROOT / "Dockerfile").read_text()
    *_, policy = yaml.safe_load_all((ROOT / "deploy/rayservice.yaml").read_text())
    rules = {
        n["ports"][0]["port"]: n.get("from") for n in policy["spec"]["ingress"] if "ports" in n
    }
    assert rules.keys() == {8000, 8080}
    assert "monitoring" in str(rules[8080])


AS_ON_WINDOWS = """
import asyncio, os, platform, select, socket, sys
import click, httpx, numpy, pytest
for module, names in {
    os: ["fork", "sysconf", "sched_getaffinity", "getuid"], select: ["poll"], socket: ["AF_UNIX"]
}.items():
    for name in names:
        if hasattr(module, name):
            delattr(module, name)
sys.modules.update(dict.fromkeys(["fcntl", "grp", "pwd", "resource", "termios", "uvloop"]))
platform.system = lambda: "Windows"

import gradserve, gradserve_kernels.runtime.machine
from gradserve_service.cli import main
url = sys.argv[1]
with gradserve.Client(url) as client, client.put([1, 2]) as handle:
    assert client.grad(lambda w: (w * handle).sum())(1.0) == 3
main(["info", "--url", url], standalone_mode=False)
assert gradserve_kernels.runtime.machine.usable_cores() == os.cpu_count()
with pytest.raises(gradserve.InvalidArgumentError, match="no Unix sockets"):
    gradserve.Client("unix:///a")
main(["serve"])
"""


def test_without_posix_the_client_works_and_the_server_says_where_it_runs(server):
    command = [sys.executable, "-c", AS_ON_WINDOWS, server.url]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert "cumprod" in done.stdout
    assert done.stderr.startswith("Error: the server runs on Linux and macOS"), done.stderr


def test_every_deployment_keeps_named_tensors_on_a_volume():
    image = (ROOT / "Dockerfile").read_text()
    (folder,) = re.findall(r"GRADSERVE_DATA_DIR=(\S+)", image)
    for instruction in ("VOLUME", "install -d -o gradserve"):
        assert folder in re.search(f"{instruction} (.*)", image)[1].split()
    compose = yaml.safe_load((ROOT / "docker-compose.yml").read_text())
    for service in compose["services"].values():
        volumes = dict(reversed(each.split(":")) for each in service["volumes"])
        assert volumes[folder] in compose["volumes"]
    ray, claim, _ = yaml.safe_load_all((ROOT / "deploy/rayservice.yaml").read_text())
    pod = ray["spec"]["rayClusterConfig"]["workerGroupSpecs"][0]["template"]["spec"]
    (worker,), (volume,) = pod["containers"], pod["volumes"]
    assert {"name": "GRADSERVE_DATA_DIR", "value": folder} in worker["env"]
    assert worker["volumeMounts"] == [{"name": volume["name"], "mountPath": folder}]
    assert volume["persistentVolumeClaim"]["claimName"] == claim["metadata"]["name"]
    assert claim["spec"]["accessModes"] == ["ReadWriteMany"]

"""Named tensors outlast restarts, kills, full disks and changes of keys."""

import fcntl
import os
import random
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count

import httpx
import ml_dtypes
import numpy as np
import pytest

import gradserve
from gradserve import Client
from gradserve_core.dtypes import TensorType
from gradserve_service.named.folder import DataFolder
from gradserve_service.named.records import Record
from servers import COMMAND, MIB, ROOT, assert_problem, eventually, running_server
from stored_tensors import announce, folder_of, leftovers, read_stored, send_part

# This folder was written by the first release that had named tensors. Never change it.
FORMAT_1 = ROOT / "tests/service/format_1"


@pytest.fixture
def data(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def serve(device, data, tmp_path_factory):
    """Starts a server on the data folder. Each one that it starts has the same address."""
    socket = tmp_path_factory.mktemp("s") / "s"

    def start(*flags, **env):
        fixed = f"--device={device}", f"--data-dir={data}", f"--uds={socket}"
        return running_server(*fixed, *flags, env=env)

    return start


def http_to(server, key="none"):
    transport = httpx.HTTPTransport(uds=server.url.removeprefix("unix://"))
    headers = {"Authorization": f"Bearer {key}"}
    return httpx.Client(transport=transport, base_url="http://test", headers=headers, timeout=120)


@pytest.mark.stress
def test_a_fit_carries_on_across_a_kill_and_what_an_upload_left_is_cleaned_up(serve, data):
    points, losses, is_done = np.random.default_rng(0).normal(3, 1, (2000, 2)), [], False

    def fit(client):
        handle, centre = client.put(points, "points"), np.zeros(2)
        slope = client.jit(gradserve.value_and_grad(lambda c, x: np.mean((x - c) ** 2)))
        while not is_done or len(losses) < 200:
            loss, gradient = slope(centre, handle)
            centre = centre - 0.2 * gradient
            losses.append(loss)
            time.sleep(0.002)
        return centre

    with ThreadPoolExecutor() as threads:
        try:
            with serve() as first, http_to(first) as http:
                fitting = threads.submit(fit, client := Client(first.url, retries=20))
                eventually(lambda: len(losses) > 3 or fitting.done())
                ref = announce(http, "points", other := np.ones(2 * MIB)).json()["ref"]
                assert send_part(http, ref, other, 0).status_code == 200
            assert leftovers(data)
            with serve(), client:
                assert leftovers(data) == []
                done = len(losses)
                eventually(lambda: len(losses) > done + 3 or fitting.done())
                is_done = True
                np.testing.assert_allclose(fitting.result(), points.mean(0))
        finally:
            is_done = True
    distances = 0.8 ** np.arange(len(losses))[:, None] * points.mean(0)
    np.testing.assert_allclose(losses, points.var(0).mean() + np.mean(distances**2, axis=1))


def test_format_1_opens_and_owners_outlast_changes_of_keys(serve, data):
    shutil.copytree(FORMAT_1, data)
    stored = {
        "books/2026/hazard": ("ann", np.arange(6, dtype="f4").reshape(2, 3)),
        "é/../halves": ("key-e6731d12fe51770e", np.array([1.5, -2], ml_dtypes.bfloat16)),
        "scalar": ("anonymous", np.array(1 - 2j)),
    }
    # The second tensor was put with the plain key "first", which was then at the list's start.
    with serve(GRADSERVE_API_KEYS="new,first", GRADSERVE_OWNER_KEYS="ann=a2,anonymous=n") as server:
        for key, (name, (owner, array)) in zip(["a2", "first", "n"], stored.items(), strict=True):
            assert read_stored(data, name)[1]["owner"] == owner
            with Client(server.url, key) as client:
                for found in (client.get(name).numpy(), client.run(np.copy, client.get(name))):
                    np.testing.assert_array_equal(found, array, strict=True)
                # The same contents still have the same version, so old handles stay good.
                assert client.get(name).ref == client.put(array, name, shared=key == "a2").ref
        with Client(server.url, "new") as client:
            assert [each["name"] for each in client.tensors()] == ["books/2026/hazard"]
            client.put([7], "mine")
        (owners,) = [each["owners"] for each in server.records("keeping named tensors")]
        assert owners[1:] == [stored["é/../halves"][0], "ann", "anonymous"]
    with serve(GRADSERVE_OWNER_KEYS=f"{owners[0]}=newer") as server:
        with Client(server.url, "newer") as client:
            assert client.get("mine").numpy() == 7
            client.delete("mine")
        with Client(server.url, "new") as client, pytest.raises(gradserve.UnauthorizedError):
            client.get("books/2026/hazard")


@pytest.mark.parametrize(
    ("value", "says"),
    [
        ("a-secret", "entry 1 of"),
        ("ann=k,Bob=secret", "entry 2 of"),
        ("secret==", "OWNER=KEY"),
        ("ann=secret,bob=secret", "both ann and bob"),
    ],
)
def test_a_bad_list_of_owners_is_refused_without_showing_a_key(value, says):
    env = os.environ | {"GRADSERVE_OWNER_KEYS": value}
    done = subprocess.run([*COMMAND, "serve", "--port=0"], env=env, capture_output=True, text=True)
    assert (done.returncode, says in done.stderr, "secret" in done.stderr) == (1, True, False)


@pytest.mark.stress
def test_servers_that_share_the_folder_see_each_others_changes(device, data):
    flags = f"--device={device}", f"--data-dir={data}", "--max-key-disk-bytes=30MiB"
    env, array = {"GRADSERVE_API_KEYS": "a,b"}, np.arange(2.0 * MIB)
    key = {"Authorization": "Bearer a"}
    with (
        running_server(*flags, env=env) as one,
        httpx.Client(base_url=one.url, headers=key) as http,
    ):
        ref = announce(http, "x", array).json()["ref"]
        send_part(http, ref, array, 0)
        with (
            running_server(*flags, env=env) as two,
            Client(one.url, "a") as here,
            Client(two.url, "a") as there,
            Client(one.url, "b") as reader,
        ):
            # A server that starts leaves another's uploads alone, and can finish them.
            handle = there.put(array, "x", shared=True)
            assert two.metrics(**key)["requests_total ok put_part"] == 1
            assert reader.run(np.max, handle) == array[-1]
            with pytest.raises(gradserve.StoreFullError, match="16,777,216 bytes under 1 other"):
                here.put(array, "y")

            def is_refused():
                with suppress(gradserve.UnknownRefError):
                    return reader.run(np.max, handle) != array[-1]
                return True

            there.put(array, "x")
            eventually(is_refused)
            assert here.run(np.max, handle) == array[-1]
            there.delete("x")
            eventually(lambda: not one.metrics(**key)["device_bytes stored"])
            here.put(array, "y")


def test_a_full_disk_leaves_the_old_contents(device, data):
    data.mkdir()
    script = f'mount -t tmpfs -o size=28m tmpfs {data} && exec "$@"'
    small_disk = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"]
    if not shutil.which("unshare") or subprocess.run([*small_disk, "true"]).returncode:
        pytest.skip("a small disk needs a mount namespace")
    flags = f"--device={device}", f"--data-dir={data}", "--max-key-disk-bytes=1GiB"
    with (
        running_server(*flags, command=[*small_disk, *COMMAND]) as server,
        Client(server.url) as client,
        httpx.Client(base_url=server.url) as http,
    ):
        old, new = client.put(np.full(1000, 1.0), "x"), np.full(2 * MIB, 2.0)
        ref = announce(http, "x", new).json()["ref"]
        send_part(http, ref, new, 0)
        client.put(np.zeros(2 * MIB), "filler")
        assert_problem(send_part(http, ref, new, 1), 507, "store_full", says="disk is full")
        with pytest.raises(gradserve.StoreFullError, match="free on the server's disk"):
            client.put(new, "x")
        assert client.run(np.sum, client.get("x")) == old.numpy().sum() == 1000
        client.delete("filler")
        assert client.run(np.sum, client.put(new, "x")) == 4 * MIB


@pytest.mark.stress
def test_a_backup_stops_only_changes_and_others_files_are_left_alone(serve, data):
    shutil.copytree(FORMAT_1, data)
    others = ["uploads/-note", "uploads/scans/a", "trash/keep", "tensors/scans/a.npy", "lock"]
    others = [data / name for name in others] + [folder_of(data, "scalar") / "notes.txt"]
    for path in others:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    with (data / "gradserve.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with (
            serve("--queue-seconds=0.2", "--max-in-flight=1") as server,
            Client(server.url, retries=0) as client,
        ):
            assert client.run(np.conj, client.get("scalar")) == 1 + 2j
            for change in (lambda: client.put(1, "scalar"), lambda: client.delete("scalar")):
                with pytest.raises(gradserve.BusyError, match="during a backup"):
                    change()
            fcntl.flock(lock, fcntl.LOCK_UN)
    with serve() as server, Client(server.url) as client:
        client.put(1, "scalar")
        assert len(client.tensors()) == 2
    assert [path.read_text() for path in others] == ["mine"] * len(others)
    assert len(list(data.glob("tensors/*/record.json"))) == 3


def test_a_server_reads_only_the_records_that_others_have_changed(data, monkeypatch):
    folders, reads = [DataFolder(data, True, 1) for _ in range(2)], []
    read = DataFolder._readable
    monkeypatch.setattr(DataFolder, "_readable", lambda *x: reads.append(x) or read(*x))
    monkeypatch.setattr("gradserve_service.named.changes.LINES", 8)
    # The last server has missed more changes than the list holds, and so reads all records.
    for count_before, folder in enumerate([*folders * 20, *folders[:1] * 9, folders[1]]):
        reads.clear()
        with folder.changing():
            assert folder.usage_of("ann") == (count_before, 8 * count_before)
            record = Record.of(str(count_before), "ann", False, TensorType((), np.dtype("f8")), b"")
            (upload := data / "uploads" / record.ref).mkdir()
            folder.install(record, upload)
        assert len(reads) <= 2 or len(reads) == count_before == 49


def test_without_a_usable_folder_all_else_works(serve, data):
    data.write_text("a file is in the way")
    with serve() as server, Client(server.url) as client, client.put(1) as unnamed:
        assert [each["ref"] for each in client.tensors()] == [unnamed.ref]
        with pytest.raises(gradserve.GradserveError, match="cannot use its --data-dir"):
            client.put(1, "x")
        assert server.records("cannot write to --data-dir")


@pytest.mark.stress
@pytest.mark.parametrize(("old", "new"), [(None, 1), (1, 2), (1, 1), (1, None)])
def test_a_kill_at_each_use_of_the_disk_leaves_the_old_contents_or_the_new(tmp_path, old, new):
    command = [sys.executable, ROOT / "tests/support/crashing_put.py"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}

    def contents(data):
        if (folder_of(data, "x") / "record.json").exists():
            (value,) = set(read_stored(data, "x")[0])
            return value
        return None

    with subprocess.Popen(command, **pipes) as child:

        def has_ended(data, action, kill_at=0):
            print(data, action or "delete", kill_at, file=child.stdin, flush=True)
            return {"0\n": True, "-9\n": False}[child.stdout.readline()]

        seen = []
        for kill_at in count(1):
            data = tmp_path / str(kill_at)
            assert has_ended(data, old or "start")
            if has_ended(data, new, kill_at):
                break
            seen.append(contents(data))
            # Either a server starts alone, or another that shares the folder is asked again.
            is_repeated = new and kill_at % 2
            assert has_ended(data, new if is_repeated else "start")
            assert contents(data) == (new if is_repeated else seen[-1])
            assert leftovers(data) == []
    assert contents(data) == new
    assert seen == sorted(seen, key=[old, new].index)
    assert set(seen) == {old, new}


@pytest.mark.stress
def test_a_hundred_kills_at_random_moments_lose_and_tear_nothing(serve, data, device):
    rng, stamps = random.Random(0), count(1)
    sizes = {"small": 1000, "medium": 100_000, "large": 1_300_000}
    # A name may have what it had before its last change, unless that change was acknowledged.
    allowed, acknowledged = {name: {None} for name in sizes}, []

    def contents(name, stamp):
        return np.arange(sizes[name]) + stamp * 2**32

    def keep_changing(url, name, has_begun):
        with Client(url, retries=0) as client, suppress(gradserve.TransportError):
            for _ in range(10_000):
                stamp = next(stamps)
                value = None if stamp % 5 == 0 and None not in allowed[name] else stamp
                allowed[name].add(value)
                has_begun.set()
                client.put(contents(name, value), name) if value else client.delete(name)
                allowed[name] = {value}
                acknowledged.append(name)

    def check(client):
        assert leftovers(data) == []
        names = [each["name"] for each in client.tensors()]
        for name in sizes:
            found = client.get(name).numpy() if name in names else None
            stamp = None if found is None else found[0] >> 32
            assert stamp in allowed[name]
            allowed[name] = {stamp}
            for array in (found, read_stored(data, name)[0]) if stamp else ():
                np.testing.assert_array_equal(array, contents(name, stamp))

    # The disk's code is the same with a GPU, where each start takes much longer.
    for _ in range(100 if device == "cpu" else 5):
        with ThreadPoolExecutor() as threads, serve() as server, Client(server.url) as client:
            check(client)
            has_begun = threading.Event()
            writers = [threads.submit(keep_changing, server.url, x, has_begun) for x in sizes]
            has_begun.wait()
            time.sleep(rng.uniform(0, 0.3))
        for writer in writers:
            writer.result()
    with serve() as server, Client(server.url) as client:
        check(client)
    assert set(acknowledged) == set(sizes)

"""Puts a large named tensor, restarts the server and uses it, beside raw TCP and a plain file.

Needs Linux, memory for two copies of the tensor, and room on the disk for one.
"""

import asyncio
import os
import socket
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np

from benchmarks.report import options_parser, server_hardware, table, write_page
from benchmarks.wire_peers import receive_into
from gradserve import AsyncClient, Client, value_and_grad
from servers import MIB, running_server

COLUMNS, PIECE, NAME = 1000, 8 * MIB, "benchmark/rows"
RESET_PEAK = "5"


def loss(weights, rows):
    return np.mean(np.tanh(rows @ weights))


def seconds_of(work, *arguments):
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def random_rows(count):
    """Returns the rows, and their loss's gradient at zero, which is their mean."""
    rows = np.empty((count, COLUMNS), np.float32)

    def fill(first):
        np.random.default_rng(first).random(dtype="f4", out=(block := rows[first : first + 4096]))
        return block.sum(0, dtype="f8")

    with ThreadPoolExecutor(os.cpu_count()) as threads:
        return rows, sum(threads.map(fill, range(0, count, 4096))) / count


def pieces_of(array):
    data = memoryview(array).cast("B")
    return (data[start : start + PIECE] for start in range(0, len(data), PIECE))


def discard_from(listener, size):
    with listener.accept()[0] as connection:
        buffer = np.empty(PIECE, np.uint8)
        for start in range(0, size, PIECE):
            receive_into(connection, buffer[: size - start])
        connection.sendall(b"!")


def raw_tcp_seconds(array):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        sink = get_context("spawn").Process(target=discard_from, args=(listener, array.nbytes))
        sink.start()
        with socket.create_connection(listener.getsockname()) as connection:
            # The first piece is larger than the socket's buffer, so it waits for the sink to start.
            connection.sendall(next(pieces := pieces_of(array)))
            seconds = seconds_of(lambda: [*map(connection.sendall, pieces), connection.recv(1)])
        sink.join()
    return seconds * array.nbytes / (array.nbytes - PIECE)


def write_plainly(array, path):
    with path.open("wb") as file:
        file.writelines(pieces_of(array))
        file.flush()
        os.fsync(file.fileno())


def read_plainly(path):
    with path.open("rb", 0) as file:
        buffer = bytearray(PIECE)
        while file.readinto(buffer):
            pass


def uncache(path):
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def first_use_seconds(server, handle, exact):
    """Returns the first call's time and a later one's. `explain` compiles, and loads no tensor."""
    with Client(server.url) as client:
        weights, step = np.zeros(COLUMNS, np.float32), client.jit(value_and_grad(loss))
        step.explain(weights, handle)
        first = seconds_of(
            lambda: np.testing.assert_allclose(step(weights, handle)[1], exact, 1e-5)
        )
        return first, min(seconds_of(step, weights, handle) for _ in range(3))


def peaks_in_mib(server):
    """Returns the peak memory of the server and of this process."""
    texts = [Path(f"/proc/{pid}/status").read_text() for pid in (server.process.pid, "self")]
    return np.array([int(text.partition("VmHWM:")[2].split()[0]) / 1024 for text in texts])


async def put_with_asyncio(url, rows):
    async with AsyncClient(url) as client:
        await client.put(rows, NAME)


def measure(options, folder):
    rows, exact = random_rows(int(options.gigabytes * 1e9) // (4 * COLUMNS))
    flags = [f"--device={options.device}", f"--data-dir={folder}/data"]
    flags += [f"--cache-dir={folder}/cache", f"--max-key-disk-bytes={rows.nbytes}"]
    flags += [f"--max-store-bytes={rows.nbytes}", f"--max-device-bytes={2 * rows.nbytes}"]
    up = {"raw TCP, into one buffer": raw_tcp_seconds(rows)}
    up["a plain write and fsync"] = seconds_of(write_plainly, rows, folder / "plain")
    (folder / "plain").unlink()
    with running_server(*flags) as server, Client(server.url) as client:
        Path("/proc/self/clear_refs").write_text(RESET_PEAK)
        info, at_start = client.info(), peaks_in_mib(server)
        up["`AsyncClient.put`"] = seconds_of(asyncio.run, put_with_asyncio(server.url, rows))
        client.delete(NAME)
        up["`Client.put`"] = seconds_of(client.put, rows, NAME)
        grown = peaks_in_mib(server) - at_start
        up["the same `put` again, which sends nothing"] = seconds_of(client.put, rows, NAME)
        handle, last = client.get(NAME), rows[-1].copy()
        rows[...] = 0
        up["`Handle.numpy(into=)`"] = seconds_of(handle.numpy, rows)
        np.testing.assert_array_equal(rows[-1], last)
    (path,), back = folder.glob("data/tensors/*/*.npy"), {}
    for place in ("the page cache", "the disk"):
        prepare = uncache if place == "the disk" else read_plainly
        prepare(path)
        back[f"a plain read, from {place}"] = seconds_of(read_plainly, path)
        prepare(path)
        with running_server(*flags) as server:
            back[f"the first call, from {place}"], later = first_use_seconds(server, handle, exact)
    return info, rows.nbytes, up, back, grown, later


def main():
    parser = options_parser(__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--gigabytes", type=float, default=20)
    parser.add_argument("--folder", help="a folder on the disk to measure; else a temporary one")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        info, size, up, back, grown, later = measure(options, Path(folder))

    def speeds(times):
        rows = [[name, f"{each:.1f}", f"{size / each / 1e9:.2f}"] for name, each in times.items()]
        return table(["", "seconds", "GB/s"], rows)

    command = f"python -m benchmarks.named_tensors --device {options.device}"
    write_page(
        options.out / "named-tensors.md",
        "# A large named tensor",
        f"Written by `{command} --gigabytes {options.gigabytes:g}` on {server_hardware(info)}. "
        f"The tensor has {size:,} bytes of random float32, and the server is on loopback. "
        "Each time is from one run.",
        "## Up and down",
        speeds(up),
        "A put includes its checksums on both sides, and ends once the tensor is on disk. Over the "
        f"first two, the server's peak memory grew by {grown[0]:,.0f} MiB, and the client's "
        f"by {grown[1]:,.0f} MiB.",
        "## After a kill and a restart",
        speeds(back),
        "The first call uses a handle from before the restart. It reads the file, checks it, "
        "copies it to the device and computes a gradient, which is checked against NumPy's. Its "
        f"program is compiled beforehand. A later call takes {1000 * later:,.1f} ms.",
    )


if __name__ == "__main__":
    main()

"""Tensors that travel in parts, and the commands for named tensors."""

import asyncio
import json
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import gradserve
from gradserve import AsyncClient, Client, transfers
from gradserve.http import progress, retries
from gradserve_service.cli import main
from servers import MIB
from stand_ins import losing_replies


@given(st.data(), arrays.array_shapes(max_dims=4, max_side=6))
def test_any_run_of_elements_is_cut_from_any_layout(data, shape):
    array = np.arange(np.prod(shape)).reshape(shape)
    array = array.transpose(data.draw(st.permutations(range(array.ndim))))
    array = array[tuple(slice(None, None, data.draw(st.sampled_from([1, -1, 2]))) for _ in shape)]
    start = data.draw(st.integers(0, array.size - 1))
    stop = data.draw(st.integers(start + 1, array.size))
    assert transfers._elements(array, start, stop).tolist() == array.ravel()[start:stop].tolist()


@pytest.mark.parametrize(("dtype", "is_fortran"), [("<f4", False), (">f4", True)])
def test_a_mapped_file_goes_up_and_comes_down_in_constant_memory(
    client, tmp_path, monkeypatch, dtype, is_fortran
):
    monkeypatch.setattr("gradserve.clients.PARTS_AT_ONCE", 1)
    source = np.lib.format.open_memmap(tmp_path / "a.npy", "w+", dtype, (4099, 5003), is_fortran)
    source[...] = np.arange(source.size, dtype="f4").reshape(source.shape)
    target = np.lib.format.open_memmap(tmp_path / "b.npy", "w+", "f4", source.shape)
    tracemalloc.start()
    try:
        client.put(np.load(tmp_path / "a.npy", "r"), "parts/mapped").numpy(into=target)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    client.delete("parts/mapped")
    assert peak < (18 if is_fortran else 1) * MIB < source.nbytes / 4
    assert np.array_equal(source, target)


def test_every_step_is_retried_and_takes_effect_once(server, client, monkeypatch):
    monkeypatch.setattr(retries, "FIRST_SECONDS", 0.001)
    monkeypatch.setattr(transfers, "MOST_WHOLE_BYTES", MIB)
    # The gateway loses replies by their order, so they must come one at a time.
    monkeypatch.setattr("gradserve.clients.PARTS_AT_ONCE", 1)
    array, before = np.arange(1.1 * MIB), {each["ref"] for each in client.tensors()}
    with losing_replies(server.url, of_every=2) as (url, statuses), Client(url) as lossy:
        handles = [lossy.put(array, "parts/retried"), lossy.put(array)]
        assert all(np.array_equal(each.numpy(), array) for each in handles)
        assert {x["ref"] for x in lossy.tensors()} - before == {each.ref for each in handles}
        lossy.free(handles), lossy.delete("parts/retried")
    assert set(statuses) == {200}
    assert {each["ref"] for each in client.tensors()} <= before


def test_an_array_that_changes_while_it_is_put_is_refused(client, server, monkeypatch):
    array, sending = np.zeros(3 * MIB), transfers._sending

    def changing_first(*arguments):
        array[-1] += 1
        return sending(*arguments)

    async def with_asyncio():
        async with AsyncClient(server.url) as other:
            await other.put(array, "parts/changed")

    monkeypatch.setattr(transfers, "_sending", changing_first)
    for put in (lambda: client.put(array, "parts/changed"), lambda: asyncio.run(with_asyncio())):
        with pytest.raises(gradserve.InvalidArgumentError, match=r"part 2 .* did the array change"):
            put()
    with pytest.raises(gradserve.UnknownRefError):
        client.get("parts/changed")


def test_each_transfer_has_one_bar(server, monkeypatch, capsys):
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    with Client(server.url, progress=True) as client:
        client.put(np.zeros(3 * MIB), "parts/shown").numpy()
        client.delete("parts/shown")
    shown = capsys.readouterr().err
    for title in ("checksum", "put", "get"):
        assert f"{title} parts/shown:   0%" in shown
    assert "/25.2M" in shown
    assert "tensors/" not in shown


@pytest.fixture
def run(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def invoke(line, status=0):
        env = {"GRADSERVE_URL": server.url}
        done = CliRunner().invoke(main, line, env=env, catch_exceptions=False)
        assert done.exit_code == status, done.output
        return done.output

    return invoke


@pytest.mark.parametrize(
    "array",
    [np.arange(6.0).reshape(2, 3), np.array(3, "u1"), np.ones((0, 2), ml_dtypes.bfloat16)],
    ids=["matrix", "scalar", "empty"],
)
def test_the_commands_put_and_get_each_kind_of_file(run, client, array):
    np.save("a.npy", array), np.savez("a.npz", out_grad=array)
    safetensors.numpy.save_file({"w": array, "b": np.ones(1)}, "a.safetensors")
    for source in ("a.npy", "a.npz", "a.safetensors:w"):
        assert run(f"put {source} --name shell/x").endswith("is on the server\n")
        np.testing.assert_array_equal(client.get("shell/x").numpy(), array, strict=True)
        run("get shell/x -o b.npy"), run("get shell/x -o b.safetensors"), run("rm shell/x")
        found = (
            np.load("b.npy").view(array.dtype),
            safetensors.numpy.load_file("b.safetensors")["x"],
        )
        for each in found:
            np.testing.assert_array_equal(each, array, strict=True)


def test_the_commands_list_remove_and_explain(run, client, tmp_path):
    np.savez("two.npz", a=np.arange(1000.0), b=[1, 2])
    assert "two.npz has 2 tensors: 'a', 'b'; write two.npz:NAME" in run("put two.npz --name x", 2)
    run("put two.npz:a --name 'shell/a b' --shared"), run("put two.npz:b --name shell/b")
    rows = [line.split(maxsplit=4) for line in run("ls").splitlines()]
    assert rows[0] == ["BYTES", "TYPE", "OWNER", "ACCESS", "NAME"]
    assert ["8,000", "float64[1000]", "anonymous", "shared", "shell/a b"] in rows
    assert "shell/b" in [each["name"] for each in json.loads(run("ls --json"))]
    assert run("get shell/b") == "shell/b int64[2] =\n[1 2]\n"
    assert "must be a .npy or" in run("get shell/b -o b.txt", 2)
    run("rm 'shell/a b' shell/b")
    assert "no tensor is named 'shell/b'" in run("rm shell/b", 2)
    assert "`gradserve ls` lists" in run("get shell/b -o b.npy", 2)
    assert "give a NAME" in run("rm", 2)
    assert [path.name for path in tmp_path.iterdir()] == ["two.npz"]

"""One key cannot shut another out of the server's places, its memory, its workers or the device."""

import asyncio
from collections import Counter
from contextlib import ExitStack

import numpy as np
import pytest

import gradserve
import rigged
import runaways
from gradserve import Client
from gradserve_service.config.settings import Settings
from gradserve_service.execution import turns
from gradserve_service.execution.admission import Admission, Memory
from gradserve_service.http import loop_turns
from rigged import rigged_server
from servers import (
    answer_on,
    assert_own_answer,
    assert_problem,
    eventually,
    running_server,
    tagged_body,
)

KEYS = {"GRADSERVE_API_KEYS": "greedy,modest"}
GREEDY = "Authorization: Bearer greedy\r\n"
AS_MODEST = {"Authorization": "Bearer modest"}


def assert_is_served(client):
    for rows in (1, 2**20):
        assert_own_answer(client, 3, rows)
    with client.put(np.arange(4.0)) as handle:
        assert client.grad(lambda w: np.sum(w * handle))(1.0) == 6
        assert handle.numpy().tolist() == [0, 1, 2, 3]


def test_others_are_served_beside_runaway_jobs(device):
    with (
        running_server("--device", device, runaways.NO_DEADLINE, env=KEYS) as server,
        ExitStack() as stack,
    ):
        for _ in range(6):
            stack.enter_context(server.begin(None, runaways.hours_of_work(), headers=GREEDY))
        eventually(lambda: server.metrics(**AS_MODEST)["in_flight"] == 6)
        assert_is_served(Client(server.url, "modest", retries=0))
        # The key's own small calls do not wait for its large ones either.
        assert Client(server.url, "greedy", retries=0).sum_grad(2, x_shape=[1]) == 2
        assert server.metrics(**AS_MODEST)["in_flight"] == 6


def test_a_runaway_that_compiled_holds_up_none_of_its_keys_other_jobs(device):
    def runaway(z, x):
        return sum(runaways.complex_powers(z + np.cumsum(x)[n], 2**40) for n in range(100))

    body = runaways.body_of(runaway, np.array(1.5 + 1j), np.ones(100, "f2"))
    with running_server("--device", device, runaways.NO_DEADLINE) as server:
        with server.begin(None, body), Client(server.url, retries=0) as client:
            eventually(lambda: server.metrics()["device_bytes claimed"])
            assert client.cumprod_grad([2j, 3], [1, 1], axis=0).tolist() == [4, -2j]
            assert_is_served(client)
        server.await_idle()


@pytest.mark.stress
def test_others_are_served_beside_300_requests_that_never_end(device):
    with rigged_server("--device", device, env=KEYS) as (server, folder), ExitStack() as stack:
        modest, body = Client(server.url, "modest", retries=0), tagged_body(1, rigged.HANGS)
        assert_own_answer(modest, 1, 5000)
        flood = [
            stack.enter_context(server.begin("cumprod", body, headers=GREEDY)) for _ in range(300)
        ]
        eventually(
            lambda: server.metrics(**AS_MODEST).get("requests_total busy cumprod_grad") == 76
        )
        assert_is_served(modest)
        (folder / "release").touch()
        answers = list(map(answer_on, flood))
    assert Counter(each.status_code for each in answers) == {200: 224, 503: 76}
    assert_problem(max(answers, key=lambda each: each.status_code), 503, "busy", says="this key's")


def admission(keys, **settings):
    budgets = {"max_host_bytes": 2**20, "max_device_bytes": 2**20}
    return Admission(Settings(api_keys=tuple(keys), **budgets | settings))


@pytest.mark.parametrize("places", [2, 5, 256])
def test_a_flood_leaves_a_place_for_another_key_but_a_lone_key_may_take_all(places):
    for keys in ("a", "ab"):
        shared = admission(keys, max_in_flight=places)
        with pytest.raises(gradserve.BusyError):
            [shared.enter(1) for _ in range(places + 1)]
        assert (shared.in_flight == places) == (keys == "a")
    assert shared.enter(2)


@pytest.mark.parametrize("kind", Memory._fields)
def test_memory_goes_to_the_key_that_holds_least(kind):
    async def main():
        shared, served = admission("abc"), []

        async def hold(key, size, until):
            with shared.enter(key) as claim:
                await claim.grow(Memory(**{kind: size}))
                served.append(key)
                await until.wait()

        async def start(*arguments):
            tasks.append(asyncio.create_task(hold(*arguments)))
            await asyncio.sleep(0)

        tasks, first_ends, all_end = [], asyncio.Event(), asyncio.Event()
        await start(1, 2**18, first_ends)
        for _ in range(9):
            await start(1, 2**18, all_end)
        # The flood has left the last eighth free, and a request that needs more is next in line.
        await start(2, 2**17, all_end)
        await start(3, 2**18, all_end)
        assert served == [1, 1, 1, 2]
        first_ends.set()
        while len(served) < 5:
            await asyncio.sleep(0)
        assert served[4] == 3
        all_end.set()
        await asyncio.gather(*tasks)
        assert shared.claimed == (0, 0)

    asyncio.run(main())


def test_a_keys_replies_leave_the_others_their_share():
    async def main():
        shared = admission("ab", queue_seconds=0.01)
        claims = [shared.enter(1) for _ in range(20)]
        for claim in claims:
            await claim.grow(Memory(2**11), is_body=True)
        replies = (claim.grow(Memory(2**16)) for claim in claims)
        await asyncio.gather(*replies, return_exceptions=True)
        return shared.claimed.host

    assert 2**19 < asyncio.run(main()) <= 2**20 * 7 // 8


@pytest.mark.parametrize("kind", Memory._fields)
def test_a_request_that_must_wait_does_not_keep_free_memory_from_an_idle_key(kind):
    async def main():
        shared = admission("abc", queue_seconds=999)
        await shared.enter(1).grow(Memory(**{kind: 2**19}))
        large = asyncio.create_task(shared.enter(2).grow(Memory(**{kind: 3 * 2**18})))
        await asyncio.sleep(0)
        await shared.enter(3).grow(Memory(**{kind: 2**16}))
        # Now that the third key holds some, it waits behind the second.
        more = asyncio.create_task(shared.enter(3).grow(Memory(**{kind: 2**16})))
        await asyncio.sleep(0)
        assert (large.done(), more.done(), shared.waiting) == (False, False, 2)

    asyncio.run(main())


def test_a_small_claim_gets_in_after_another_key_has_used_up_the_overdraft():
    async def main():
        shared = admission("ab", queue_seconds=0.01)
        await shared.enter(1).grow(Memory(2**20))
        with pytest.raises(gradserve.BusyError, match="memory"):
            [await shared.enter(1).grow(Memory(1024)) for _ in range(20)]
        await (claim := shared.enter(2)).grow(Memory(1024))
        return claim.held

    assert asyncio.run(main()) == (1024, 0)


def test_keys_get_equal_turns_however_many_jobs_they_have(monkeypatch):
    now, line, slices = [0], turns.Turns(), Counter()
    monkeypatch.setattr(turns, "monotonic", lambda: now[0] / 1000)
    monkeypatch.setattr(line._changed, "wait", lambda seconds: None)
    jobs = [(1, n) for n in range(8)] + [(2, 0), (3, 0)]
    for now[0] in range(3000):
        running = {key for key, job in jobs if line.take(key, job)}
        slices.update(running)
    assert all(950 < slices[key] < 1100 for key in (1, 2, 3)), slices

    # A job that is stuck never asks again, and still the turn comes round to the others.
    line.leave(3, 0)
    taken = [line.take(2, 0) for now[0] in range(3000, 4000)]
    assert 450 < sum(taken) < 550


def test_a_keys_transfers_start_a_few_in_each_pass_of_the_loop():
    async def main():
        line, started = loop_turns.LoopTurns(), Counter()

        async def transfer(key):
            await line.take(key, 4 * loop_turns.BYTES_PER_PASS)
            started[key] += 1

        transfers = asyncio.gather(*map(transfer, [1] * 50 + [2]))
        for _ in range(4):
            await asyncio.sleep(0)
        assert started == {1: 1, 2: 1}
        await transfers
        assert started == {1: 50, 2: 1}

    asyncio.run(main())

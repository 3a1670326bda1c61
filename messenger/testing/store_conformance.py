"""The behaviour that every store has. To run it on yours:

class TestLedger(StoreConformance):
    @pytest.fixture
    def dsn(self):
        return "ledger://localhost"
"""

import multiprocessing
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from secrets import token_hex
from time import monotonic, sleep
from typing import ClassVar

import pytest

from messenger.backends import find_store
from messenger.dsn import Dsn
from messenger.store import MAX_KEY_BYTES, Change, Store
from messenger.transport import TransportConfig

_PATIENCE = 60.0
_ROUNDS = 25


def _open(config: TransportConfig) -> Store:
    return find_store(config)(config)


def _wait_until_absent(store: Store, key: str) -> None:
    deadline = monotonic() + _PATIENCE
    while store.get([key]) != [None]:
        assert monotonic() < deadline
        sleep(0.01)


def _compete(store: Store, rival: int, rivals: int) -> list[str]:
    """Contend for everything, once all the rivals are there, and say what was won."""
    store.increment("arrived", 1, None)
    deadline = monotonic() + _PATIENCE
    while store.increment("arrived", 0, None) < rivals:
        assert monotonic() < deadline
        sleep(0.005)
    won = []
    for turn in range(_ROUNDS):
        won.append(f"number {store.increment('counter', 1, 3600)}")
        if store.commit([Change(f"lock {turn}", None, b"mine", 3600)]):
            won.append(f"lock {turn}")
        if store.take(f"prize {turn}"):
            won.append(f"prize {turn}")
        # Each writes one key of a pair if the other is absent, so only one may ever be written.
        mine, other = (f"{{s}}{turn}/{(rival + side) % 2}" for side in (0, 1))
        if store.commit([Change(mine, None, b"mine"), Change(other, None, None)]):
            won.append(f"pair {turn}")
        _transfer(store, ["{s}/accounts/a", "{s}/accounts/b"][:: 1 if rival % 2 else -1])
    return won


def _transfer(store: Store, keys: list[str]) -> None:
    while True:
        held = store.get(keys)
        assert held[0] == held[1]
        new = b"%d" % (int(held[0] or 0) + 1)
        if store.commit([Change(key, held[0], new) for key in keys]):
            return


def _compete_in_a_process(config: TransportConfig, rival: int, rivals: int) -> list[str]:
    with closing(_open(config)) as store:
        return _compete(store, rival, rivals)


def _check_contest(store: Store, rivals: int, run: Callable[[], list[list[str]]]) -> None:
    for turn in range(_ROUNDS):
        store.put(f"prize {turn}", b"gold", None)
    won = [each for results in run() for each in results]
    once = [f"{what} {turn}" for what in ("lock", "prize", "pair") for turn in range(_ROUNDS)]
    numbers = [f"number {n + 1}" for n in range(rivals * _ROUNDS)]
    assert sorted(won) == sorted(once + numbers)
    assert list(store.scan("{s}/accounts/", 9).values()) == [b"%d" % (rivals * _ROUNDS)] * 2


class StoreConformance:
    is_shared: ClassVar[bool] = True
    """Whether other processes see the same entries."""

    @pytest.fixture
    def dsn(self) -> str:
        raise NotImplementedError("Give the subclass a `dsn` fixture.")

    @pytest.fixture
    def store_app_name(self) -> str:
        return f"test{token_hex(4)}"

    @pytest.fixture
    def store_config(self, dsn: str, store_app_name: str) -> TransportConfig:
        return TransportConfig("store", Dsn.parse(dsn), store_app_name)

    @pytest.fixture
    def store(self, store_config: TransportConfig) -> Iterator[Store]:
        with closing(_open(store_config)) as store:
            yield store

    def test_values_come_back_as_they_went_in(self, store: Store) -> None:
        values = [b"", b"0", bytes(range(256)), b"'; -- %s ? \\", b"x" * 1_000_000]
        keys = [f"{{s}}{n}" for n in range(len(values))]
        for key, value in zip(keys, values, strict=True):
            store.put(key, b"old", None)
            store.put(key, value, None)
        assert store.get([*keys, "{s}absent", keys[1]]) == [*values, None, b"0"]
        assert store.get([]) == []

    def test_keys_are_any_text_and_compared_exactly(self, store: Store) -> None:
        keys = ["", "a", "A", "a ", "á", "a\0", "a\0b", "%", "*", "?", "'", "{}", "{", "\n", "🐦"]
        keys += ["k" * MAX_KEY_BYTES, "k" * (MAX_KEY_BYTES - 1)]
        for key in keys:
            assert store.commit([Change(key, None, key.encode())])
        assert [store.take(key) for key in keys] == [key.encode() for key in keys]
        assert [store.take(key) for key in keys] == [None] * len(keys)

    def test_an_expired_entry_is_absent_to_every_call(self, store: Store) -> None:
        keys = ["taken", "added", "swapped", "deleted", "counted", "{s}a", "last"]
        for key in keys:
            started = monotonic()
            store.put(key, b"5", 0.1)
        _wait_until_absent(store, "last")
        assert monotonic() - started > 0.09
        assert store.take("taken") is None
        assert store.commit([Change("added", None, b"new")])
        assert not store.commit([Change("swapped", b"5", b"new")])
        assert not store.commit([Change("deleted", b"5", None)])
        assert store.increment("counted", 1, None) == 1
        assert store.commit([Change("{s}a", None, b"new"), Change("{s}b", None, b"new")])
        assert [store.get([key])[0] for key in keys[1:6]] == [b"new", None, None, b"1", b"new"]

    def test_a_write_replaces_the_lifetime(self, store: Store) -> None:
        store.put("kept", b"1", 0.2)
        store.put("kept", b"1", None)
        store.put("spent", b"1", 0)
        assert store.get(["spent"]) == [None]
        store.put("cut short", b"1", None)
        assert store.commit([Change("cut short", b"1", b"1", 0.25)])
        _wait_until_absent(store, "cut short")
        assert store.get(["kept"]) == [b"1"]

    def test_a_counter_keeps_the_lifetime_that_it_started_with(self, store: Store) -> None:
        assert (store.increment("lasting", 2, None), store.increment("lasting", -5, 0.01)) == (
            2,
            -3,
        )
        store.increment("brief", 1, 0.5)
        if store.increment("brief", 1, 3600) == 2:  # Unless this machine stalled in between.
            _wait_until_absent(store, "brief")
        assert store.get(["lasting"]) == [b"-3"]

    @pytest.mark.parametrize("ttl", [None, 3600])
    def test_a_counter_is_exact_to_64_bits_and_refuses_the_rest(
        self, store: Store, ttl: float | None
    ) -> None:
        assert store.increment("n", 2**63 - 2, ttl) == 2**63 - 2
        assert store.increment("n", 1, ttl) == 2**63 - 1
        for held in (b"%d" % (2**63 - 1), b"", b"1.5", b"1x", b"1\n", b"\xff", b"9" * 30):
            store.put("n", held, None)
            with pytest.raises(ValueError):
                store.increment("n", 1, ttl)
            assert store.get(["n"]) == [held]
        with pytest.raises(ValueError):
            store.increment("new", 2**63, ttl)
        assert store.get(["new"]) == [None]

    @pytest.mark.parametrize("key", ["plain", "{s}/folder/listed"])
    def test_a_change_is_made_only_if_the_key_holds_what_is_expected(
        self, store: Store, key: str
    ) -> None:
        held: bytes | None = None
        for value in (None, b"", b"a", b"a", b"a", b"A", None):
            for wrong in {None, b"", b"a", b"a ", b"A"} - {held}:
                assert not store.commit([Change(key, wrong, value)])
                assert store.get([key]) == [held]
            assert store.commit([Change(key, held, value)])
            held = value
            assert store.get([key]) == [held]

    def test_a_commit_makes_all_its_changes_or_none(self, store: Store) -> None:
        keys = ["{s}a", "{s}/f/b", "{s}c"]
        store.put("{s}a", b"1", None)
        changes = [Change("{s}a", b"1", None), Change("{s}/f/b", None, b"2")]
        assert not store.commit([*changes, Change("{s}c", b"", b"3")])
        assert (store.get(keys), store.scan("{s}/f/", 9)) == ([b"1", None, None], {})
        assert store.commit([*changes, Change("{s}c", None, b"3")])
        assert store.get(keys) == [None, b"2", b"3"]
        assert store.commit([])

    def test_scan_gives_a_folders_greatest_live_keys(self, store: Store) -> None:
        names = [*(f"{n:04}" for n in range(600)), "Z", "a", "é", "🐦"]
        keys = [f"{{s}}/f/{name}" for name in names]
        others = ["{s}/f", "{s}/ff/z", "{s}/g/z", "{s}/F/z"]
        assert store.commit([Change(key, None, key.encode()) for key in keys + others])
        assert store.commit([Change(keys.pop(-2), "{s}/f/é".encode(), None)])
        assert store.commit([Change(f"{{s}}/f/z{n}", None, b"brief", 0.05) for n in range(5)])
        _wait_until_absent(store, "{s}/f/z4")
        for limit in (0, 2, 550, sys.maxsize):
            expected = [(key, key.encode()) for key in keys[::-1][:limit]]
            assert list(store.scan("{s}/f/", limit).items()) == expected
        assert store.scan("{s}/empty/", 9) == {}

    def test_the_clock_counts_seconds(self, store: Store) -> None:
        started, first = monotonic(), store.now()
        sleep(0.05)
        assert 0.04 < store.now() - first < monotonic() - started + 0.01
        assert 1e9 < first < 1e10

    def test_it_works_again_after_close_and_setup_keeps_what_is_there(self, store: Store) -> None:
        store.setup()
        store.put("key", b"1", None)
        store.close()
        store.setup()
        assert store.get(["key"]) == [b"1"]

    def test_another_application_has_keys_of_its_own(
        self, store: Store, store_config: TransportConfig
    ) -> None:
        assert store.commit([Change("{s}/f/key", None, b"ours")])
        store.put("x:key", b"ours", None)
        with closing(_open(replace(store_config, app_name=f"{store_config.app_name}:x"))) as other:
            assert (other.scan("{s}/f/", 9), other.take("x:key"), other.take("key")) == (
                {},
                None,
                None,
            )

    def test_competing_threads_win_each_thing_once(self, store: Store) -> None:
        with ThreadPoolExecutor(8) as threads:
            _check_contest(
                store, 8, lambda: list(threads.map(_compete, [store] * 8, range(8), [8] * 8))
            )

    def test_competing_processes_win_each_thing_once(
        self, store: Store, store_config: TransportConfig
    ) -> None:
        if not self.is_shared:
            pytest.skip("it lives in one process")
        with ProcessPoolExecutor(3, multiprocessing.get_context("spawn")) as processes:
            arguments = ([store_config] * 3, range(3), [3] * 3)
            _check_contest(store, 3, lambda: list(processes.map(_compete_in_a_process, *arguments)))

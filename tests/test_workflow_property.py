"""Random nestings of chains and batches, with failures, replays and duplicate deliveries."""

import json
import random
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import count

import pytest

from messenger import Batch, Chain, Context, Discard, Message, Unrecoverable, handler
from support.flows import watch_sends


class Leaf(Message, name="leaf"):
    name: str
    fate: str = "succeeds"


FATES = ["succeeds"] * 6 + ["retries", "discards", "adds", "breaks", "breaks", "cancels"]


@dataclass
class Node:
    kind: str
    name: str
    children: list = field(default_factory=list)
    fate: str = ""
    allow_failures: bool = False

    def workflow(self):
        if self.kind == "leaf":
            return Leaf(name=self.name, fate=self.fate)
        parts = [child.workflow() for child in self.children]
        then, catch, last = (
            Leaf(name=f"{self.name} {end}") for end in ("then", "catch", "finally")
        )
        if self.kind == "chain":
            return Chain(parts, catch=catch)
        callbacks = {"then": then, "catch": catch, "finally_": last}
        return Batch(parts, name=self.name, allow_failures=self.allow_failures, **callbacks)

    def walk(self):
        yield self
        for child in self.children:
            yield from child.walk()


def grow(chance, names, fates, depth=0):
    kind = chance.choice(["chain", "batch"] * (depth < 4) + ["leaf"] * depth)
    node = Node(kind, f"n{next(names)}", allow_failures=chance.random() < 0.6)
    if kind == "leaf":
        node.fate = chance.choice(fates)
    else:
        size = chance.choice([0, 1, 2, 2, 3, 4]) if depth else 3
        node.children = [grow(chance, names, fates, depth + 1) for _ in range(size)]
    return node


class World:
    def __init__(self):
        self.is_mended = False
        self.ended = []
        self.ids = defaultdict(set)
        self.unfinished = []

        @handler
        async def run(leaf: Leaf, context: Context):
            self.ids[leaf.name].add(context.id)
            if leaf.fate == "retries" and context.attempt == 1:
                raise ValueError
            if leaf.fate == "breaks" and not self.is_mended:
                raise Unrecoverable("broken")
            if leaf.fate == "adds" and context.batch:
                context.batch.add([Leaf(name=f"{leaf.name} added")])
            if leaf.fate == "cancels" and context.batch:
                await context.batch.acancel()
            if leaf.name.endswith("finally") and context.batch.pending:
                self.unfinished.append(leaf.name)
            self.ended.append(leaf.name)
            if leaf.fate == "discards":
                raise Discard

        self.handler = run


def check(root, world, bus, is_delivered_once):
    batches = {batch.name: batch for batch in bus.batches.newest(1000)}
    # An addition that is refused fails a handler that has run to its end.
    refused = {json.loads(m.body)["name"] for m in bus.failed.show() if "has finished" in m.error}
    ran = Counter(name for name in world.ended if not (is_delivered_once and name in refused))
    assert world.unfinished == []
    assert {len(ids) for ids in world.ids.values()} <= {1}
    if is_delivered_once:
        assert {times for name, times in ran.items() if not name.endswith("catch")} <= {1}

    def has_started(node):
        return any(each.name in world.ids or each.name in batches for each in node.walk())

    def lets_the_next_start(node):
        if node.kind == "batch":
            return node.name in batches and not batches[node.name].cancelled
        return (
            ran[node.name] if node.kind == "leaf" else all(map(lets_the_next_start, node.children))
        )

    for node in root.walk():
        if node.kind == "chain":
            for place, step in enumerate(node.children):
                assert not has_started(step) or all(map(lets_the_next_start, node.children[:place]))
        if batch := batches.get(node.name):
            assert (batch.finished, batch.pending, batch.progress) == (True, 0, 100)
            assert batch.total >= len(node.children)
            assert min(batch.succeeded, batch.failed, batch.skipped) >= 0
            assert ran[f"{node.name} finally"]
            assert bool(ran[f"{node.name} then"]) == (batch.state == "succeeded")
            assert bool(ran[f"{node.name} catch"]) == (batch.failure is not None)
            if is_delivered_once and not batch.cancelled:
                assert batch.failed == sum(not lets_the_next_start(c) for c in node.children)
    assert root.kind == "chain" or root.name in batches
    return batches, ran


CASES = [("memory", seed) for seed in range(36)]
CASES += [(kind, seed) for kind in ("sqlite", "redis") for seed in range(100, 104)]


@pytest.mark.parametrize(("kind", "seed"), CASES)
def test_every_workflow_ends_with_counts_that_add_up(make_bus, dsn_of, monkeypatch, kind, seed):
    chance, world = random.Random(seed), World()
    is_delivered_once, is_forgiving = seed % 2 == 0, seed % 3 == 0
    root = grow(chance, count(), FATES[:-1] if is_forgiving else FATES)
    for node in root.walk():
        node.allow_failures |= is_forgiving
    bus = make_bus(world.handler, dsn=dsn_of(kind), retry={"max_retries": 1, "delay": 0.001})
    if not is_delivered_once:
        watch_sends(bus, monkeypatch, lambda packet: [packet] * chance.choice([1, 1, 1, 2]))

    def drain():
        bus.consume(stop_when_empty=True, time_limit=60, concurrency=chance.choice([1, 10]))

    bus.dispatch(root.workflow())
    drain()
    check(root, world, bus, is_delivered_once)
    world.is_mended = True
    bus.failed.retry(all=True)
    drain()
    batches, ran = check(root, world, bus, is_delivered_once)
    assert bus.application.ledger.watched() == []
    # Only a replay that adds to its batch, which has finished meanwhile, may fail again.
    parked = bus.failed.show()
    assert all("has finished" in each.error for each in parked)
    if is_forgiving and not parked:
        assert all(ran[node.name] for node in root.walk() if node.kind == "leaf")
        assert {batch.state for batch in batches.values()} <= {"succeeded"}

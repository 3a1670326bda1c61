"""One backend's run: rounds of traffic, each struck by one fault part of the way through."""

import asyncio
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from itertools import count, cycle, islice
from random import Random

import yaml

from messenger import Bus, OutcomeUnknown, TransportError
from soak.fleet import Fleet
from soak.jobs import RETRIES, Work
from soak.report import Report
from support.backends import private_server, scratch_folder
from support.proxy import Proxy
from support.waiting import wait_until

_FAULTS = ("broker killed", "worker killed", "link cut", "link refused", "link half-open")
_FEWEST_ROUNDS = 4
_ROUND = 4000
_SENDERS = 50
_WORKERS = 3
_PATIENCE = 90
"""With no progress for this long, what is still missing is lost. It is three default leases."""


def soak(backend, *, seed, messages, lease=None):
    """The seed fixes the messages and the faults, though not how the processes interleave."""
    with ExitStack() as stack:
        folder = stack.enter_context(scratch_folder())
        server = stack.enter_context(private_server(backend))
        proxy = stack.enter_context(Proxy(server.url))
        retry = {"max_retries": RETRIES, "delay": "50ms"}
        options = {"lease": lease} if lease else {}
        settings = {
            "name": "soak",
            "handlers": ["soak.jobs"],
            "transports": {"work": {"dsn": proxy.dsn, "retry_strategy": retry, "options": options}},
            "routing": {"*": "work"},
        }
        (folder / "messenger.yaml").write_text(yaml.safe_dump(settings))
        bus = stack.enter_context(Bus.from_yaml(folder / "messenger.yaml"))
        bus.setup()
        ledger = stack.enter_context((folder / "ledger").open("a+"))
        fleet = stack.enter_context(closing(Fleet(folder, ledger.name, _WORKERS)))
        return _Run(Report(backend), Random(seed), bus, server, proxy, fleet, ledger).go(messages)


class _Run:
    def __init__(self, report, random, bus, server, proxy, fleet, ledger):
        self._report, self._random, self._bus = report, random, bus
        self._server, self._proxy, self._fleet, self._ledger = server, proxy, fleet, ledger
        self._probe_numbers = count(-1, -1)
        self._unfinished_line = ""

    def go(self, messages):
        self._probe()
        started = time.monotonic()
        faults = list(islice(cycle(_FAULTS), max(_FEWEST_ROUNDS, messages // _ROUND)))
        self._random.shuffle(faults)
        for index, fault in enumerate(faults):
            self._round([self._plan(n) for n in range(index, messages, len(faults))], fault)
            self._report.memory.append(self._fleet.memory())
        # The proxy answers a server's keep-alives, so only this ends what it left half-open.
        self._proxy.cut()
        self._settle_accounts()
        self._report.seconds = time.monotonic() - started
        return self._report

    def _plan(self, number):
        [failures] = self._random.choices([0, 1, 2, RETRIES + 1], weights=[960, 25, 10, 5])
        if failures > RETRIES:
            self._report.doomed.add(number)
        delay = self._random.uniform(0.01, 2) if self._random.random() < 0.05 else None
        return Work(number=number, failures=failures), delay

    def _round(self, plans, fault):
        strikes_at = len(self._handled()) + len(plans) * self._random.uniform(0.1, 0.6)
        with ThreadPoolExecutor() as threads:
            sending = threads.submit(asyncio.run, self._send_all(iter(plans)))
            wait_until(lambda: len(self._handled()) >= strikes_at, _PATIENCE, self._fleet.log)
            self._inflict(fault)
            self._report.faults[fault] += 1
            if fault != "worker killed":
                self._report.recoveries.append(self._probe())
            sending.result()

    def _inflict(self, fault):
        match fault:
            case "broker killed":
                self._server.kill()
                self._server.start()
            case "worker killed":
                self._fleet.replace_one(self._random)
            case "link cut":
                self._proxy.cut()
            case "link refused" | "link half-open":
                (self._proxy.refuse if fault == "link refused" else self._proxy.swallow)()
                time.sleep(self._random.uniform(0.2, 2))
                self._proxy.restore()

    async def _send_all(self, plans):
        async def sender():
            for message, delay in plans:
                await self._send(message, delay)

        await asyncio.gather(*(sender() for _ in range(_SENDERS)))

    async def _send(self, message, delay=None):
        try:
            await self._bus.adispatch(message, delay=delay)
        except OutcomeUnknown:
            self._report.in_doubt.add(message.number)
        except TransportError:
            self._report.refused.add(message.number)
        else:
            self._report.accepted.add(message.number)

    def _probe(self):
        """The seconds until a message sent from now on is handled, behind whatever is queued."""

        async def keep_sending():
            started, sends = time.monotonic(), {}
            while not any(number in self._handled() for number in sends):
                assert time.monotonic() - started < _PATIENCE, self._fleet.log()
                number = next(self._probe_numbers)
                sends[number] = asyncio.create_task(self._send(Work(number=number)))
                await asyncio.sleep(0.1)
            seconds = time.monotonic() - started
            await asyncio.gather(*sends.values())
            return seconds

        return asyncio.run(keep_sending())

    def _handled(self):
        self._fleet.check()
        *lines, self._unfinished_line = (self._unfinished_line + self._ledger.read()).split("\n")
        self._report.handled.update(map(int, lines))
        return self._report.handled

    def _settle_accounts(self):
        report = self._report
        missing, progressed_at = None, time.monotonic()
        while missing != 0 and time.monotonic() < progressed_at + _PATIENCE:
            time.sleep(0.3)
            self._handled()
            with suppress(TransportError):
                bodies = [parked.body for parked in self._bus.failed.show()]
                report.parked = Counter(Work.model_validate_json(body).number for body in bodies)
            if missing != (missing := len(report.lost)):
                progressed_at = time.monotonic()

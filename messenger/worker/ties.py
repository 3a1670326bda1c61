"""What a delivery is tied to: a chain, a batch, a unique key. Each has to hear how it ended."""

from collections.abc import Callable, Sequence
from functools import partial

from messenger import headers as wire
from messenger import plans
from messenger.errors import ConfigurationError, MessengerError, StoreError, describe, is_passing
from messenger.handlers.guard import STORE_PAUSE, insist
from messenger.handlers.host import Host
from messenger.handlers.signals import Discard, Release
from messenger.plans import ChainPlan, Sequel
from messenger.stamps import CauseStamp, Failure, Stamp
from messenger.steps import Amendment
from messenger.transport import Delivery
from messenger.worker.outcome import Kind, Outcome
from messenger.workflows.engine import Engine, amended
from messenger.workflows.launcher import Launcher
from messenger.workflows.outlets import with_chains
from messenger.workflows.record import Mark
from messenger.workflows.tally import Tally

_NO_MORE_STEPS = (ChainPlan("", []),)


class Ties:
    def __init__(
        self, engine: Engine, tally: Tally, host: Host, delivery: Delivery, state: wire.State
    ) -> None:
        self._engine = engine
        self._tally = tally
        self._host = host
        self._delivery = delivery
        self._state = state
        self._body = delivery.body
        self._is_skipped = False
        member = None if state.member is None else int(state.member, 16)
        self._sequel = Sequel(_NO_MORE_STEPS if state.chain == 0 else (), state.batch, member)

    def own_body(self) -> bytes:
        """The message's JSON, without the rest of its chain."""
        if self._state.chain:
            self._body, chains = plans.split(self._body, self._state.chain)
            self._sequel = Sequel(chains, self._sequel.batch, self._sequel.member)
        return self._body

    async def admit(self) -> tuple[Stamp, ...]:
        """Raises `Discard` if its batch is cancelled, and `Release` while the store is down."""
        engine, sequel = self._engine, self._sequel
        # A callback has to see the counts that called it, which may be another worker's.
        look = self._tally.look if sequel.member is not None else engine.batches.afind
        if sequel.member is None and not engine.ledger.storage.is_set:
            sequel = Sequel(sequel.chains)  # It may be a callback for another service.
        try:
            stamps = await engine.admit(sequel, look)
        except (StoreError, ConfigurationError) as error:
            raise Release(STORE_PAUSE) from StoreError(str(error))
        if stamps is None:
            self._is_skipped = True
            raise Discard
        return stamps

    def amend(self, amendments: Sequence[Amendment]) -> tuple[bytes, int | None]:
        """Gives the body and the `chain` for any copy of it, which must not forget them."""
        self._sequel = amended(self._sequel, amendments)
        return with_chains(self._body, self._sequel.chains)

    async def end(self, outcome: Outcome, park: Callable[[MessengerError], None]) -> None:
        """Add what follows from the outcome. `park` is for when the next step cannot be sent."""
        if outcome.kind in (Kind.RELEASED, Kind.RETRY):
            return
        if key := self._state.unique:
            await insist(self._host, partial(self._engine.uniques.free, key, outcome.id))
        if not (sequel := self._sequel).waits:
            return
        outcome.steps.append(partial(self._move_on, outcome, park))
        if outcome.kind is Kind.FAILED:
            outcome.keeps_slot = True  # It may cancel the batch, and the next must find that out.
        elif not (sequel.chains or self._is_skipped):
            assert sequel.batch is not None and sequel.member is not None
            outcome.shortcut = self._tally.join(sequel.batch, (sequel.member, Mark.SUCCEEDED, None))

    async def _move_on(self, outcome: Outcome, park: Callable[[MessengerError], None]) -> None:
        sequel = self._sequel
        if outcome.error is not None:
            error = describe(outcome.error)
            failure = Failure(
                id=outcome.id, type=outcome.type, error=error, attempts=outcome.attempt
            )
            await self._launcher(outcome).fail(sequel, failure, is_caught=self._state.caught)
        elif self._is_skipped:
            await self._launcher(outcome).skip(sequel)
        else:
            try:
                await self._launcher(outcome).succeed(sequel)
            except MessengerError as refusal:
                if is_passing(refusal):
                    raise
                park(refusal)
                outcome.steps.insert(1, partial(self._move_on, outcome, park))

    def _launcher(self, outcome: Outcome) -> Launcher:
        correlation = self._delivery.headers.get(wire.CORRELATION) or self._state.batch
        cause = CauseStamp(correlation_id=str(correlation or outcome.id), causation_id=outcome.id)
        tools, counter = self._engine.tools, self._tally.count
        return Launcher(tools, self._host, repeats=True, cause=cause, counter=counter)

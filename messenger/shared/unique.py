"""`dispatch(unique=...)`: a key that one message holds from its dispatch to its ending."""

from contextlib import suppress
from functools import partial
from hashlib import blake2b

from messenger.errors import StoreError
from messenger.loops import in_thread
from messenger.plans import Unique
from messenger.shared.storage import Storage, take_unless_cancelled
from messenger.stamps import UniqueStamp
from messenger.store import Change

_PAST_ITS_DUE_TIME = 86400.0


def unique_for(stamp: UniqueStamp, scope: str, delay: float, body: bytes = b"") -> Unique:
    """Keys of different scopes never meet. With no key of its own, the body is the key."""
    digest = blake2b(
        repr((scope, body if stamp.key is None else stamp.key)).encode(), digest_size=16
    )
    return Unique(digest.hexdigest(), stamp.seconds or delay + _PAST_ITS_DUE_TIME)


class UniqueKeys:
    def __init__(self, storage: Storage) -> None:
        self.storage = storage

    async def claim(self, unique: Unique, id: str, *, resuming: bool = False) -> bool:
        """With `resuming`, this id may have claimed it before and died without sending."""
        store = self.storage.require("unique=")
        key, owner = f"unique:{unique.key}", id.encode()
        give_back = partial(store.commit, [Change(key, owner, None)])

        def take() -> bool:
            try:
                return store.commit([Change(key, None, owner, unique.seconds)]) or (
                    resuming and store.commit([Change(key, owner, owner, unique.seconds)])
                )
            except StoreError:
                with suppress(StoreError):  # Only the reply may have been lost.
                    give_back()
                raise

        return await take_unless_cancelled(take, give_back)

    async def free(self, key: str, id: str) -> None:
        if self.storage.is_set:  # A subscriber in another service may have none.
            await in_thread(self.storage.store.commit, [Change(f"unique:{key}", id.encode(), None)])

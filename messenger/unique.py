"""`dispatch(unique=...)`: a key that one message holds from its dispatch to its ending."""

from hashlib import blake2b

from messenger.loops import in_thread
from messenger.plans import Unique
from messenger.stamps import UniqueStamp
from messenger.storage import Storage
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
        self.storage.require("unique=")
        commit, key, owner = self.storage.store.commit, f"unique:{unique.key}", id.encode()
        if await in_thread(commit, [Change(key, None, owner, unique.seconds)]):
            return True
        return resuming and await in_thread(commit, [Change(key, owner, owner, unique.seconds)])

    async def free(self, key: str, id: str) -> None:
        if self.storage.is_set:  # A subscriber in another service may have none.
            await in_thread(self.storage.store.commit, [Change(f"unique:{key}", id.encode(), None)])

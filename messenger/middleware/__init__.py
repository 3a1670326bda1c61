"""Job middleware that holds across workers, for `@handler(middleware=[...])`."""

from messenger.middleware.breaker import ThrottlesExceptions
from messenger.middleware.exclusion import Idempotent, WithoutOverlapping
from messenger.middleware.limits import RateLimited
from messenger.middleware.skip import Skip

__all__ = ["Idempotent", "RateLimited", "Skip", "ThrottlesExceptions", "WithoutOverlapping"]

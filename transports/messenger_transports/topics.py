"""Binding keys as a topic exchange reads them: `*` is one word, and `#` any number."""

from collections.abc import Iterable


def matches(binding_keys: Iterable[str], routing_key: str) -> bool:
    words = routing_key.split(".")
    return any(_matches(key.split("."), words) for key in binding_keys)


def _matches(pattern: list[str], words: list[str]) -> bool:
    ends = {0}  # Each number of words that the pattern so far can have used up.
    for part in pattern:
        if part == "#" and ends:
            ends = set(range(min(ends), len(words) + 1))
        else:
            ends = {end + 1 for end in ends if end < len(words) and part in ("*", words[end])}
    return len(words) in ends

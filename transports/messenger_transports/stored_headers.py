"""Headers as JSON, for the backends that store them so. It is done for every message."""

import json

from pydantic_core import from_json, to_json

from messenger.transport import Headers, load_headers


def dump(headers: Headers) -> bytes:
    try:
        return to_json(headers, ensure_ascii=True)
    except ValueError:  # Half a surrogate pair.
        return json.dumps(headers).encode()


def load(text: str | bytes) -> Headers:
    try:
        headers = from_json(text)
    except ValueError, TypeError:
        headers = None
    return headers if type(headers) is dict else load_headers(text)

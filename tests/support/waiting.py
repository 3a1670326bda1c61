import time


def wait_until(condition, timeout=30, describe=lambda: ""):
    """The condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not so after {timeout}s\n{describe()}"
        time.sleep(0.02)
    return value

"""The soak run in short, and that its accounts would show a fault."""

from collections import Counter

import pytest

from soak.report import MIB, Report
from soak.run import soak

ON_OUR_OWN_RABBIT = pytest.mark.xdist_group("private_rabbit")


@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    "backend", [pytest.param("amqp", marks=ON_OUR_OWN_RABBIT), "redis", "postgres"]
)
def test_a_short_soak_loses_nothing(backend):
    report = soak(backend, seed=1, messages=2000, lease="2s")
    assert report.problems() == [], str(report)
    assert (len(report.accepted) > 1500, len(report.faults)) == (True, 4), str(report)
    assert report.parked.keys() >= report.doomed & report.accepted != set()


def test_the_accounts_show_a_loss_a_phantom_and_growth():
    report = Report(
        "any",
        accepted={1, 2, 3},
        refused={4},
        handled=Counter([1, 1, 4]),
        parked=Counter([2]),
        memory=[50 * MIB, 60 * MIB, 65 * MIB, 70 * MIB],
    )
    assert report.duplicates == 1
    assert report.problems() == [
        "1 accepted and then lost, such as [3]",
        "1 refused and yet delivered, such as [4]",
        "a worker grew by 10.0 MiB after warming up",
    ]

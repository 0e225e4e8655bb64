import pytest
from hypothesis import HealthCheck, settings

from kt_kernel import _core

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: left out by `scripts/test`, and run by `scripts/test --all`")


@pytest.fixture(params=_core.available_isas())
def tier(request):
    """Runs the test on every tier that this CPU has."""
    _core.force_isa(request.param)
    yield request.param
    _core.force_isa("")

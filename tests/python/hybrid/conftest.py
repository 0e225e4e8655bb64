import sys

import pytest
import torch


def _devices():
    """The mock device is there only in the process that test_mock_device.py starts."""
    if "mock_device" in sys.modules:
        return ["mock:0"]
    return ["cpu", *(["cuda:0"] if torch.cuda.is_available() else [])]


@pytest.fixture(params=_devices())
def device(request):
    return torch.device(request.param)

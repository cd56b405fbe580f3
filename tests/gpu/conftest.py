"""A missing bundle or artifact fails these tests; only a missing GPU skips them."""

import pytest
import torch

import cubinet
from tests.gpu.support import DEFAULT, EXTRA


@pytest.fixture(scope="session")
def default():
    return cubinet.load(DEFAULT)


@pytest.fixture(scope="session")
def kernels():
    return cubinet.load(DEFAULT, EXTRA)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)

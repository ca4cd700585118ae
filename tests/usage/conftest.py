from functools import partial

import pytest

from tests.support.conversations import PRICES


@pytest.fixture
def usage(night, command):
    night.configure(PRICES, [night.folder / "dev"])

    return partial(command, "usage")

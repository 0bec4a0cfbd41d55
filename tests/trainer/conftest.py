import os
from unittest import mock

import pytest


@pytest.fixture(autouse=True)
def with_its_own_environment():
    """Older `TrainingArguments` write their precision there, for every later trainer."""
    with mock.patch.dict(os.environ):
        yield

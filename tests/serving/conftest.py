import io
import logging

import pytest

from vla_rl.serving.access import KEY_VARIABLE


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.delenv(KEY_VARIABLE, raising=False)


@pytest.fixture
def server_log():
    """All that the server logs, at any level."""
    logger, handler = logging.getLogger("vla_rl.serving"), logging.StreamHandler(io.StringIO())
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    yield handler.stream.getvalue
    logger.removeHandler(handler)
    logger.setLevel(logging.NOTSET)

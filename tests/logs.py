import io
import logging

import pytest

from loopstop.telemetry.log import configure_logging


@pytest.fixture
def logged():
    """Everything that this process logs during the test, as it would reach a file."""
    stream = io.StringIO()
    handlers = logging.root.handlers[:]
    configure_logging(stream=stream)
    yield stream
    configure_logging()
    logging.root.handlers[:] = handlers

import io
import logging

import pytest

from loopstop.telemetry.log import configure_logging


@pytest.fixture(autouse=True, scope="session")
def _log_to_standard_error():
    """Unconfigured, the log goes to standard output, and a proxy's late line could land in a command's output."""
    handlers = logging.root.handlers[:]
    configure_logging()
    logging.root.handlers[:] = handlers


@pytest.fixture
def logged():
    """Everything that this process logs during the test, as it would reach a file."""
    stream = io.StringIO()
    handlers = logging.root.handlers[:]
    configure_logging(stream=stream)
    yield stream
    configure_logging()
    logging.root.handlers[:] = handlers

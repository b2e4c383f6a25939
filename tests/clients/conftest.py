"""Codex tries a WebSocket first, so each of its tests runs twice: the provider accepts that, or it refuses."""

import pytest


@pytest.fixture(autouse=True, params=["websocket", "http"])
def transport(request, provider):
    provider.handshake_status = 101 if request.param == "websocket" else 404
    return request.param


def pytest_collection_modifyitems(items):
    def is_needless(item):
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        return parameters.get("transport") == "http" and "codex" not in item.name

    items[:] = [item for item in items if not (item.path.parent.name == "clients" and is_needless(item))]

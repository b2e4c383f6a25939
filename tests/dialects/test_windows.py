import pytest

from loopstop.dialects.windows import windows_in

NOW = 1_800_000_000
CLAUDE, CHATGPT = "anthropic-ratelimit-unified-", "x-codex-"


def read(prefix, values):
    headers = [(f"{prefix}{name}".encode(), str(value).encode()) for name, value in values.items()]
    return [(window.name, window.used, window.resets_at - NOW) for window in windows_in(headers, NOW)]


def test_claude_gives_fractions_for_each_window():
    values = {"5h-utilization": 0.9, "7d_opus-utilization": 1.02, "overage-utilization": 0.99}
    values |= {f"{name}-reset": NOW + 60 for name in ("5h", "7d_opus", "overage")}
    assert read(CLAUDE, values) == [("5h", 90, 60), ("7d_opus", 100, 60)]


@pytest.mark.parametrize(("minutes", "second"), [(300, [("5h", 7, 30)]), (0, []), ("inf", []), ("", [])])
def test_chatgpts_windows_are_named_for_their_length(minutes, second):
    values = {"primary-used-percent": 42.4, "primary-window-minutes": 10080, "primary-reset-at": NOW + 60}
    values |= {"secondary-used-percent": 7, "secondary-window-minutes": minutes, "secondary-reset-after-seconds": 30}
    assert read(CHATGPT, values) == [("7d", 42.4, 60), *second]


@pytest.mark.parametrize("used", ["", "high", "nan", "inf", -0.1, 95, "é"])
def test_an_odd_share_is_ignored(used):
    assert read(CLAUDE, {"5h-utilization": used, "5h-reset": NOW + 60}) == []


@pytest.mark.parametrize("reset", ["", "soon", 0, NOW - 1, NOW * 1000, "nan"])
def test_a_window_with_an_odd_reset_is_ignored(reset):
    assert read(CLAUDE, {"5h-utilization": 0.95, "5h-reset": reset}) == []

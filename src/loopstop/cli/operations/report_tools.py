"""The report's table of the calls that passed an MCP relay."""

from collections.abc import Sequence

from loopstop.analysis.reports.tools import ToolCalls, Tools
from loopstop.analysis.wording import count

NUMBERS = ("Calls", "Timeouts", "Retries", "Outages", "Breakers opened", "Refused")


def tools_table(tools: Tools) -> tuple[str, Sequence[str], list[Sequence[str]]]:
    """Its title, headings and rows."""
    more = f" ({len(tools.tools)} of {tools.total:,})" if tools.total > len(tools.tools) else ""
    return f"Tools behind the MCP relay{more}", ("Tool", *NUMBERS, "Server"), [*map(_row, tools.tools)]


def _row(tool: ToolCalls) -> Sequence[str]:
    counts = (tool.calls, tool.timeouts, tool.retries, tool.outages, tool.breakers_opened, tool.refusals)
    return tool.tool, *map(count, counts), tool.server if tool.enforced else f"{tool.server} (observed)"

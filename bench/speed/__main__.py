"""Measures what the proxy costs, beside a bare relay and Portkey, and how long its commands take.

    python -m bench.speed CORPUS [SCENARIO...]

CORPUS is a folder under which tau2, mcpmark, codex-deepswe and swebench-java lie, each as NAME.jsonl.gz. It needs
npm, PostgreSQL, `ip` and the right to make a network namespace, in which only loopback exists.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import uvloop

from bench.speed import scenarios, waits
from bench.speed.proxies import install_portkey
from loopstop.proxy.server.serving import raise_file_limit

SCENARIOS = scenarios.SCENARIOS | waits.SCENARIOS


def shown(value):
    if not isinstance(value, float):
        return str(value)
    return f"{value:.2f}" if value < 20 else f"{value:.0f}"


async def report(corpus, names):
    for name in names:
        print(name, flush=True)
        async for row in SCENARIOS[name](corpus):
            print("  " + ", ".join(f"{figure}: {shown(value)}" for figure, value in row.items()), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument(
        "scenarios", nargs="*", metavar="SCENARIO", help=f"any of {', '.join(SCENARIOS)}; all by default"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.scenarios) - set(SCENARIOS):
        parser.error(f"unknown scenario: {', '.join(sorted(unknown))}")
    if not os.environ.get("LOOPSTOP_BENCH_SEALED"):
        install_portkey()
        os.execvpe(
            "unshare",
            ["unshare", "--net", sys.executable, *sys.orig_argv[1:]],
            os.environ | {"LOOPSTOP_BENCH_SEALED": "1"},
        )
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    raise_file_limit()
    uvloop.run(report(arguments.corpus, arguments.scenarios or SCENARIOS))


if __name__ == "__main__":
    main()

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from loopstop.telemetry.health import Health
from loopstop.telemetry.metrics import Metrics
from tests.provider import Reply, diligent, stubborn

WORKER = """
import sys
from loopstop.guard.records import Record
from loopstop.guard.spending.spend import Spend
from loopstop.telemetry.health import Health
from loopstop.telemetry.metrics import Metrics

metrics = Metrics(lambda: Health(embedder=sys.argv[1], store_problem=""))
turn = dict(turn=1, run=1, session="", key="", key_name="", dialect="", model="", at=0.0)
metrics.count_decision(Record(**turn, spend=Spend(tokens=100)))
sys.stdout.buffer.write(metrics.exposition())
"""


def samples(text):
    families = text_string_to_metric_families(text)
    return {(each.name, *sorted(each.labels.values())): each.value for family in families for each in family.samples}


async def scrape(http, proxy):
    return samples((await http.get(f"{proxy.url}/metrics")).text)


async def test_loops_failures_spend_and_times_are_counted(provider, proxy, make_agent, http):
    agents = [make_agent(proxy), make_agent(proxy)]
    for agent, provider.script in zip(agents, (stubborn(), diligent()), strict=True):
        await agent.run()
    provider.script = [Reply("Overloaded.", status=503)]
    await http.post(
        f"{proxy.url}/v1/chat/completions", json={"model": "m", "messages": [{"role": "user", "content": "Hi"}]}
    )
    records = await proxy.recorded(sum(len(agent.heard) for agent in agents) + 1)

    seen = await scrape(http, proxy)

    assert seen["loopstop_stops_total", "loop", "true"] == 1
    assert seen["loopstop_failures_total", "upstream_status"] == 1
    assert seen[("loopstop_tokens_total",)] == sum(record.spend.tokens for record in records) > 0
    assert seen[("loopstop_dollars_total",)] == pytest.approx(sum(record.spend.money for record in records) / 1e10)
    assert seen[("loopstop_run_seconds_count",)] == 2
    assert seen[("loopstop_added_seconds_count",)] == len(records)
    assert seen[("loopstop_loop_steps_count",)] > 0
    assert seen["loopstop_degraded", "store"] == 0


async def test_no_client_can_add_a_series(provider, proxy, make_agent, http):
    async def run(number):
        provider.script = diligent(1, f"tool{number}")
        tools = {f"tool{number}": lambda arguments: "A page."}
        await make_agent(proxy, tools=tools, key=f"sk-{number}", model=f"model{number}").run()
        await proxy.recorded(2 * (number + 1))
        return (await scrape(http, proxy)).keys()

    assert await run(0) == await run(1)


def test_workers_add_up_and_a_dead_ones_health_is_forgotten(tmp_path):
    def worker(embedder):
        environment = os.environ | {"PROMETHEUS_MULTIPROC_DIR": str(tmp_path)}
        return samples(subprocess.check_output([sys.executable, "-c", WORKER, embedder], env=environment, text=True))

    first, second = worker("failing"), worker("ready")

    assert (first[("loopstop_tokens_total",)], first["loopstop_degraded", "embedder"]) == (100, 1)
    assert (second[("loopstop_tokens_total",)], second["loopstop_degraded", "embedder"]) == (200, 0)


def test_the_example_rules_and_the_manual_name_only_real_metrics():
    root = Path(__file__).parents[2]
    exposition = Metrics(lambda: Health(embedder="ready", store_problem="")).exposition().decode()
    real = set(re.findall(r"^# TYPE (\w+)", exposition, re.MULTILINE))
    [group] = yaml.safe_load((root / "config/alerts.yml").read_text())["groups"]

    used = {
        name.removesuffix("_bucket") for rule in group["rules"] for name in re.findall(r"loopstop_\w+", rule["expr"])
    }
    documented = set(re.findall(r"^\| `(loopstop_\w+)`", (root / "docs/monitoring.md").read_text(), re.MULTILINE))

    assert used <= real
    assert documented == {name for name in real if not name.endswith("_created")}

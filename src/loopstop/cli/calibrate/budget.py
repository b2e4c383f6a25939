"""Works out a run budget from past runs, and prints it as TOML."""

from collections import Counter
from collections.abc import Iterator, Sequence
from math import ceil
from pathlib import Path
from typing import Any

import click

from loopstop.analysis import calibration
from loopstop.analysis.calibration import RunHealth, RunLimits, Sample, Streak
from loopstop.analysis.limit_values import as_toml
from loopstop.analysis.samples import independent_samples, stored_samples, transcript_sample
from loopstop.analysis.tolerance import Guarantee
from loopstop.analysis.wording import count, dollars
from loopstop.cli.opening import with_store
from loopstop.cli.reading import Transcripts
from loopstop.config import Config, Options, load
from loopstop.config.spelling import LIMIT_SETTINGS
from loopstop.config.tables import dotted
from loopstop.guard.spending.spend import DOLLAR
from loopstop.guard.wording import plural


def print_budget(
    paths: Sequence[Path], risk: float, confidence: float, wanted: Sequence[str], key: str | None, **flags: Any
) -> None:
    settings, guarantee = load(Options(**flags)), Guarantee(risk, confidence)
    transcripts = Transcripts(paths, settings, transcript_sample)
    samples = independent_samples(transcripts) if paths else _from_store(settings, key)
    measures = _measures(samples, wanted)
    if not any(sample.health is RunHealth.HEALTHY for sample in samples):
        raise click.ClickException(
            "\n".join(["there is no healthy run to base the limits on.", *_too_few(samples, measures, guarantee)])
        )
    budget, kind = calibration.guaranteed(samples, measures, guarantee), "calibrated"
    heading = [_summary(samples)]
    promise = f"With {_percent(confidence)} confidence these limits stop at most {_percent(risk)} of healthy runs."
    if budget is None:
        budget, kind = calibration.provisional(samples, measures), "provisional"
        heading = ["PROVISIONAL: there are too few runs for the guarantee.", *_too_few(samples, measures, guarantee)]
        promise = f"Provisional, with no guarantee: {calibration.PROVISIONAL_FACTOR} times what the largest run needed."
        click.secho("These limits are provisional: there are too few runs for the guarantee.", fg="yellow", err=True)
    streak = calibration.useless_streak(samples, settings.policy_of("", key or "").useless_streak, guarantee)
    table = dotted(("keys", key, "policy")) if key else "policy"
    lines = [
        *(f"# {line}" for line in heading),
        "#",
        *(f"# {line}" for line in _comparison(samples, budget, kind)),
        f"\n[{table}]",
        f"# {_recoveries(streak)}",
        f"useless_streak = {streak.length}",
        f"\n[{table}.run]",
        f"# {promise}",
        *(f"{LIMIT_SETTINGS[measure]} = {as_toml(measure, limit)}" for measure, limit in budget.items()),
    ]
    click.echo("\n".join(lines))
    transcripts.fail_if_skipped()


def _from_store(config: Config, key: str | None) -> list[Sample]:
    advice = "name one with --db, or give transcripts"
    return with_store(config, lambda store: stored_samples(store, config, key), advice)


def _measures(samples: Sequence[Sample], wanted: Sequence[str]) -> list[str]:
    """The measures to limit. Dollars need a price for every run, as a dollar budget refuses unpriced models."""
    spends = [sample.spent for sample in calibration.healthy(samples)]
    unknown = {
        "money": not spends or not all(spend.money for spend in spends),
        "seconds": not any(spend.seconds for spend in spends),
        "tool_calls": bool(spends) and not any(spend.tool_calls for spend in spends),
    }
    unknown |= {measure: True for sample in calibration.healthy(samples) for measure in sample.unknown}
    for measure, setting in LIMIT_SETTINGS.items():
        if setting in wanted and spends and unknown.get(measure):
            raise click.ClickException(f"--limit {setting}: some of these runs do not record it")
    return [
        name for name, setting in LIMIT_SETTINGS.items() if (setting in wanted if wanted else not unknown.get(name))
    ]


def _too_few(samples: Sequence[Sample], measures: Sequence[str], guarantee: Guarantee) -> Iterator[str]:
    have, needed = len(calibration.healthy(samples)), calibration.runs_needed(samples, measures, guarantee)
    yield _summary(samples)
    yield (
        f"{needed:,} healthy ones are needed, {needed - have:,} more, to promise with "
        f"{_percent(guarantee.confidence)} confidence that {plural(len(measures), 'limit')} will stop at most "
        f"{_percent(guarantee.risk)}."
    )
    if any(sample.health is RunHealth.CUT_SHORT for sample in samples):
        yield "Stopped runs raise that number. Use the observe profile, or mark correct stops on the Review page."
    for percent in range(ceil(guarantee.risk * 100), 26):
        if calibration.guaranteed(samples, measures, Guarantee(percent / 100, guarantee.confidence)):
            yield f"These runs are enough for --risk {percent}%."
            break
    if len(measures) > 1:
        yield f"One limit, such as --limit tokens, needs {calibration.runs_needed(samples, ['tokens'], guarantee):,}."


def _summary(samples: Sequence[Sample]) -> str:
    runs = Counter(sample.health for sample in samples)
    parts = [f"{runs[RunHealth.HEALTHY]:,} healthy"]
    if runs[RunHealth.CUT_SHORT]:
        parts.append(f"{runs[RunHealth.CUT_SHORT]:,} cut short (counted as healthy, and over any limit)")
    if runs[RunHealth.UNHEALTHY]:
        parts.append(f"{runs[RunHealth.UNHEALTHY]:,} unhealthy (not used for the limits)")
    return f"Read {plural(len(samples), 'run')}: {', '.join(parts)}."


def _comparison(samples: Sequence[Sample], budget: RunLimits, kind: str) -> Iterator[str]:
    """The limits beside those of the percentile rule, and what each would have done to these runs."""
    usual = calibration.by_percentile(samples, list(budget))
    costs = [calibration.cost_of(each, samples) for each in (budget, usual, {})]
    healthy = len(calibration.healthy(samples))
    rows = [["", kind, f"{calibration.PERCENTILE}th percentile + {calibration.MARGIN:.0%}", "no limits"]]
    rows += [
        [LIMIT_SETTINGS[name], *(as_toml(name, each[name]).strip('"') for each in (budget, usual))] for name in budget
    ]
    stopped = [cost.healthy_stopped for cost in costs[:2]]
    rows.append(["healthy stopped, at most", *(f"{runs:,} ({runs / healthy:.1%})" for runs in stopped)])
    if healthy < len(samples):
        rows.append(["unhealthy stopped", *(f"{cost.unhealthy_stopped:,}" for cost in costs[:2])])
    rows.append(["tokens spent, about", *(count(cost.tokens) for cost in costs)])
    if costs[-1].money:
        rows.append(["dollars spent, about", *(dollars(cost.money / DOLLAR) for cost in costs)])
    for label, *cells in rows:
        yield f"{label:<24}" + "".join(cell.rjust(width) for cell, width in zip(cells, (14, 24, 14), strict=False))


def _recoveries(streak: Streak) -> str:
    if not streak.recoveries:
        return "No tool recovered from a result judged useless, so this stays as it is."
    longest = plural(streak.longest, "result")
    return f"Tools recovered {plural(streak.recoveries, 'time')}, at the latest after {longest} judged useless."


def _percent(share: float) -> str:
    return f"{share * 100:g}%"

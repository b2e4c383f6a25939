"""What came through the proxy of `loopstop run`: its closing lines, and whether the main agent was stopped."""

from collections.abc import Iterator

from loopstop.analysis.wording import count, dollars, duration, printable
from loopstop.engine.billing.command_budget import CommandBudget
from loopstop.guard.progress.assessments import Opinion
from loopstop.guard.records import ENDINGS, Action, Gap, Record
from loopstop.guard.spending.spend import DOLLAR
from loopstop.guard.wording import plural

MAX_STOPS_SHOWN = 5


class Summary:
    def __init__(self, command_budget: CommandBudget) -> None:
        self._command_budget = command_budget
        self._requests = self._notices = self._opinions = self._refusals = self._errors = self._notional = 0
        self.unguarded = 0  # requests of conversations in a format that is only metered
        self.runs: set[int] = set()  # requests that are only metered belong to none
        self._subagents: set[int] = set()  # their runs
        self.stops: dict[int, Record] = {}  # by run; also those of sub-agents, and those only observed
        self._rescues = self._rescue_money = 0
        self._rescued: dict[int, Record] = {}  # the latest of each run that has had a rescue
        self._unasked: set[int] = set()  # observed runs that were due for an opinion
        self._has_unpriced = self._has_enforced = False

    @property
    def was_main_agent_stopped(self) -> bool:
        return any(stop.enforced and run not in self._subagents for run, stop in self.stops.items())

    @property
    def has_had_request(self) -> bool:
        return bool(self._requests) or self._command_budget.has_open_request

    def add(self, record: Record) -> None:
        self._requests += 1
        self.unguarded += record.gap is Gap.UNGUARDED
        self._has_enforced |= record.enforced
        if record.opinion is Opinion.NOT_ASKED and not record.enforced:
            self._unasked.add(record.run)
        self._notices += len(record.notices) - record.refusals if record.enforced else record.action is Action.NOTICE
        for opinion in (record.opinion, record.checkpoint and record.checkpoint.opinion):
            self._opinions += opinion in (Opinion.STUCK, Opinion.WORKING, Opinion.FAILED)
        self._refusals += record.refusals if record.enforced else record.action is Action.REFUSAL
        self._notional += record.notional_money
        self._has_unpriced |= bool(record.unpriced_tokens)
        self._subagents.update(record.heard_of, [record.run] if record.is_subagent else ())
        if rescue := record.rescue:
            self._rescues += rescue.has_begun
            self._rescue_money += rescue.money
        if not record.side and (record.run in self._rescued or (rescue and rescue.has_begun)):
            self._rescued[record.run] = record
        if record.run and not record.label.is_side:
            self.runs.add(record.run)
        if record.action in ENDINGS:
            self.stops.setdefault(record.run, record)
        else:
            self._errors += record.status >= 400

    def lines(self) -> Iterator[str]:
        if not self._requests:
            yield "warning: no request came through, so nothing was guarded."
            yield "Does the command read OPENAI_BASE_URL or ANTHROPIC_BASE_URL? See docs/clients.md."
            return
        yield ", ".join(self._totals()) + ("." if self.stops else ". No run was stopped.")
        if not self.runs:
            yield "warning: none of these requests was watched for loops."
        elif self.unguarded:
            yield f"warning: {plural(self.unguarded, 'request')} counted against budgets, but passed unguarded."
        if doubtful := self._unasked - self.stops.keys():
            yield f"{plural(len(doubtful), 'run')} might be stopped when enforced, depending on an opinion."
        if self._rescues:
            yield self._rescue_line()
        stops = sorted(self.stops.values(), key=lambda stop: stop.run in self._subagents)
        yield from map(self._line_for, stops[:MAX_STOPS_SHOWN])
        if len(stops) > MAX_STOPS_SHOWN:
            yield f"and {len(stops) - MAX_STOPS_SHOWN} more; see `loopstop runs`."

    def _totals(self) -> Iterator[str]:
        spent, at_least = self._command_budget.spent, "at least " if self._has_unpriced else ""
        yield f"{plural(self._requests, 'request')} in {plural(len(self.runs), 'run')}"
        yield f"{count(spent.tokens)} tokens"
        if billed := spent.money - self._notional:
            yield at_least + dollars(billed / DOLLAR)
        if self._notional:
            yield f"{at_least}{dollars(self._notional / DOLLAR)} notional (a subscription)"
        yield duration(spent.seconds)
        would_be = "" if self._has_enforced else "would-be "
        counted = {
            f"{would_be}notice": self._notices,
            "opinion": self._opinions,
            f"{would_be}refusal": self._refusals,
            "error": self._errors,
        }
        yield from (plural(number, noun) for noun, number in counted.items() if number)

    def _rescue_line(self) -> str:
        rescues, runs = plural(self._rescues, "rescue"), plural(len(self._rescued), "run")
        if not any(record.enforced for record in self._rescued.values()):
            return f"would have begun {rescues} in {runs}."
        finished = sum(record.finished and run not in self.stops for run, record in self._rescued.items())
        return f"{rescues} in {runs} cost {dollars(self._rescue_money / DOLLAR)}; {finished} went on to finish."

    def _line_for(self, stop: Record) -> str:
        verb = "stopped" if stop.enforced else "would have stopped"
        if not stop.run:
            return f"{verb} a request ({stop.reason}): {printable(stop.finding)}"
        whom = "a sub-agent" if stop.run in self._subagents else "a run"
        line = f"{verb} {whom} after {plural(stop.step, 'step')} ({stop.reason}): {printable(stop.finding)}"
        return f"{line} For details: loopstop show {stop.run}"

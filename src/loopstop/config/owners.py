"""The budgets of a key's teams, and of its end users."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Generic, TypeVar

from msgspec import Struct

from loopstop.config.policies import period_limits
from loopstop.config.tables import SettingError, Table, specificity
from loopstop.guard.policy import NO_PERIOD_LIMITS, PeriodLimits

T = TypeVar("T")


class ByPattern(Generic[T]):
    """Entries by a name or a pattern. However many plain names there are, a search costs the same."""

    def __init__(self, entries: Mapping[str, T]) -> None:
        self.entries = entries
        self._patterns = sorted((each for each in entries if not specificity(each)[0]), key=specificity)

    def matching(self, name: str) -> list[T]:
        """The most specific comes last."""
        found = [self.entries[each] for each in self._patterns if each != name and fnmatchcase(name, each)]
        return [*found, self.entries[name]] if name in self.entries else found


class Team(Struct, frozen=True, eq=False, weakref=True):
    name: str
    keys: ByPattern[None]  # their names
    limits: PeriodLimits
    key_names: Mapping[str, str]  # see `Owners`

    def has(self, key_name: str) -> bool:
        return bool(self.keys.matching(key_name))


class Owners(Struct, dict=True):
    """Only the settings are fields, so two are equal if their settings are. The rest is built from those."""

    team_settings: Table
    user_settings: Table
    key_names: Mapping[str, str]  # of all that are listed by SHA-256; they may have spent before they had that name

    def __post_init__(self) -> None:
        """Raises `SettingError`."""
        self.teams = {name: _team(name, entry, self.key_names) for name, entry in sorted(self.team_settings.items())}
        self._users = ByPattern[Table](self.user_settings)
        by_key: dict[str, list[str]] = {}
        for team in self.teams.values():
            for pattern in team.keys.entries:
                by_key.setdefault(pattern, []).append(team.name)
        self._by_key = ByPattern(by_key)

    def teams_of(self, key_name: str) -> tuple[Team, ...]:
        """In the order of their names. A key without a name is in the teams that list "*"."""
        names = {name for listed in self._by_key.matching(key_name) for name in listed}
        return tuple(self.teams[name] for name in sorted(names))

    def limits_of(self, user: str, usual: PeriodLimits) -> PeriodLimits:
        """`usual` is what the key's policy gives each end user. It does not bind a request that names none."""
        if not user:
            return NO_PERIOD_LIMITS
        for exception in self._users.matching(user):
            usual = period_limits(exception, usual)
        return usual


def _team(name: str, entry: Table, key_names: Mapping[str, str]) -> Team:
    if not entry.get("keys"):
        raise SettingError(("teams", name), 'needs the names of its keys, such as keys = ["ann", "ci-*"]')
    return Team(name, ByPattern(dict.fromkeys(entry["keys"])), period_limits(entry), key_names)

"""What one turn tells the model: its notices, and the fold that may take their place."""

from collections.abc import Callable

from msgspec.structs import replace
from propcache import cached_property

from loopstop.guard.folding import Fold
from loopstop.guard.wording import notices
from loopstop.guard.wording.notices import Notice


class Told:
    def __init__(self, find_fold: Callable[[], Fold | None]) -> None:
        self.notices: list[Notice] = []  # with those that were replaced
        self.fold: Fold | None = None
        self.has_offered = False  # the latest notice offers a declaration, and no answer has come since
        self._find_fold = find_fold
        self._without_fold: list[Notice] = []

    @property
    def texts(self) -> tuple[str, ...]:
        """For the next request upstream."""
        return tuple(notice.text for notice in self.notices if not notice.is_replaced)

    @cached_property
    def possible_fold(self) -> Fold | None:
        return self._find_fold()

    def add(self, notice: Notice) -> None:
        self.notices.append(notice)
        self.has_offered = notices.makes_offer(notice.text)

    def add_or_fold(self, notice: Notice) -> None:
        """Fold if that is possible, with one short notice in place of this and all the others."""
        self.add(notice)
        if fold := self.possible_fold:
            unfolded = self._without_fold if self.fold else self.notices[:-1]
            self.fold, self._without_fold = fold, [*unfolded, notice]
            self.notices = [replace(each, is_replaced=True) for each in self.notices[:-1]]
            self.add(notices.fold(fold.steps, fold.counts, with_offer=self.has_offered, is_refusal=notice.refusal))

    def unfold_with_notices(self) -> None:
        """The provider has rejected it, so the model gets what it would have got without."""
        *self.notices, last = self._without_fold
        self.fold = self.possible_fold = None
        self.add(last)

    def unfold_without_notices(self) -> None:
        """The model repeats on purpose, so it gets its whole history and no notice."""
        self.notices = [replace(each, is_replaced=True) for each in self.notices]
        self.fold = self.possible_fold = None

    def clear(self) -> None:
        """No notice can be sent."""
        self.notices, self.fold, self.has_offered = [], None, False

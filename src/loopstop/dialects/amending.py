"""The amendments that all dialects make in the same way."""

from abc import abstractmethod
from collections.abc import Sequence
from itertools import chain
from typing import Any, TypeVar

from msgspec import Raw
from msgspec.structs import replace

from loopstop.dialects import codec
from loopstop.dialects.adapting.draft import Draft
from loopstop.dialects.adapting.table import adapt, output_limit_of
from loopstop.dialects.base import Adaptation, Amendments, Choice, Request, Tool
from loopstop.dialects.codec import ABSENT, Json, elements_of, mapping, object_of, value_of, without
from loopstop.dialects.content import Inserted
from loopstop.dialects.usage import service_in
from loopstop.guard.history.steps import Role

T = TypeVar("T")

# The settings that are tied to one model, and have to go if another model rejects them.
_TUNING = """temperature top_p top_k min_p frequency_penalty presence_penalty repetition_penalty logit_bias logprobs
    top_logprobs seed prediction verbosity reasoning reasoning_effort thinking enable_thinking thinking_budget
    context_management prompt_cache_retention"""
_NESTED_TUNING = {"text": "verbosity", "output_config": "effort"}


class AmendableRequest(Request):
    _tools_field, _choice_field = "tools", "tool_choice"
    _not_aside: tuple[str, ...] = ()  # the fields that an aside leaves out
    _no_call: Any = "none"  # the choice that forbids calls

    def amend(self, amendments: Amendments, provider: str) -> bytes:
        if self._written is not None:
            return self._written.amend(self._as_written(amendments), provider)
        most = output_limit_of(amendments.model) if amendments.model else None
        if most and (amendments.max_output or self.max_output or 0) > most:
            amendments = replace(amendments, max_output=most)
        changes = self._changes(amendments, provider) | self._tool_changes(amendments)
        if amendments.untuned:
            changes |= _untuned(codec.fields_of(self._readable))
        if amendments.model:
            changes = self._adapted(changes, amendments.model).changes | {"model": amendments.model}
        if amendments.aside:
            changes |= self._aside_changes()
        return self._rewritten(changes) if changes else self.body

    def adaptation(self, model: str) -> Adaptation:
        draft = self._adapted({}, model)
        is_renumbered = self._written is not None and draft.first_changed is not None
        return Adaptation(service_in(draft.get), 0 if is_renumbered else draft.first_changed, draft.demands, draft.stop)

    def _adapted(self, changes: Json, model: str) -> Draft:
        return adapt(
            Draft(codec.fields_of(self._readable), changes), (self.dialect.variant_of or self.dialect).name, model
        )

    @abstractmethod
    def _changes(self, amendments: Amendments, provider: str) -> Json:
        """To the history, the output limit, and whatever else only this dialect has. None removes a field."""

    def _aside_changes(self) -> Json:
        return dict.fromkeys(self._not_aside)

    @abstractmethod
    def _declaration(self, tool: Tool) -> Json: ...

    def _as_written(self, amendments: Amendments) -> Amendments:
        """With the numbers of the written messages in place of those of the restored ones."""
        places, end = self._starts, len(self)
        return replace(
            amendments,
            notices=tuple((places[min(index, end)], text) for index, text in amendments.notices),
            joined=frozenset(places[min(index, end)] for index in amendments.joined),
            foreign=frozenset(places[index] for index in amendments.foreign if index < end),
        )

    def _arranged(self, messages: Sequence[T], amendments: Amendments) -> tuple[Sequence[T], dict[int, Inserted]]:
        """The messages that are not folded, and the notices by the one of those that they precede."""
        fold_starts = {fold.stop: fold.start for fold in amendments.folds}
        by_index: dict[int, Inserted] = {}
        for index, text in amendments.notices:
            if (place := self._place_for(fold_starts.get(index, index))) is not None:
                place -= sum(len(range(fold.start, min(fold.stop, place))) for fold in amendments.folds)
                inserted = by_index.setdefault(place, Inserted([], index in amendments.joined))
                inserted.texts.append(codec.encodable(text))
        if left_out := set(chain(*amendments.folds)):
            messages = [message for index, message in enumerate(messages) if index not in left_out]
        return messages, by_index

    def _place_for(self, index: int) -> int | None:
        """No notice goes after a prefill, or between a call and its result. None means that there is no place yet."""
        index = min(index, len(self))
        while index and (before := self.message(index - 1)).role is Role.ASSISTANT and not before.is_summary:
            index -= 1
        while index < len(self) and self.message(index).role is Role.TOOL:
            index += 1
        return index

    def _tool_changes(self, amendments: Amendments) -> Json:
        changes: Json = {}
        if tools := self._amended_tools(amendments):
            changes[self._tools_field] = tools
        if amendments.no_tools and (tools or self.has_tools):  # a choice without tools is an error
            changes[self._choice_field] = self._no_call
        elif amendments.only_tool and (choice := self._unnamed_choice()):
            changes[self._choice_field] = choice
        return changes

    def _unnamed_choice(self) -> Any:
        """In place of a choice that names tools. Forcing is kept, never added: thinking models refuse it."""
        if type(self._tool_choice) is not dict:
            return None
        return "required" if self.choice is Choice.REQUIRED else "auto"

    def _amended_tools(self, amendments: Amendments) -> list[Raw | Json] | None:
        """The new list of tools, if there is one."""
        if only := amendments.only_tool:
            for declaration in elements_of(self._tools):
                if any(tool.name == only.name for tool in self._tools_in(object_of(declaration))):
                    return [declaration]
            return [self._declaration(only)]
        if (added := amendments.add_tool) and all(tool.name != added.name for tool in self.tools()):
            return [*elements_of(self._tools), self._declaration(added)]
        return None

    def _lowered(self, limit: int | None, least: int = 1) -> int | None:
        """The output limit to set, if it is below the client's own."""
        if limit is None:
            return None
        limit = max(limit, least)
        return limit if self.max_output is None or limit < self.max_output else None

    def _rewritten(self, changes: Json) -> bytes:
        if self.dialect.plain_action:  # the path names the model, and the body must not
            changes = changes | {"model": None}
        body = codec.with_fields(self._readable, changes)
        return body if self._readable is self.body else codec.restore_surrogates(body)


def _untuned(fields: Json) -> Json:
    """The changes that take the tuning out of a request with these fields."""
    changes: Json = {name: None for name in _TUNING.split() if name in fields}
    for name, inner in _NESTED_TUNING.items():
        if inner in (settings := mapping(value_of(fields.get(name, ABSENT)))):
            changes[name] = without(settings, inner) or None
    return changes

"""Cuts text into sentences, to find what a request quotes of an answer."""

import re
from collections.abc import Container, Iterable
from itertools import islice

from loopstop.guard.history.fingerprints import arguments_of, digest, strings_in
from loopstop.guard.history.steps import Answer, Call, Step

REACH = 60_000  # characters of a text that are read
END_LENGTH = 32  # letters and digits at each end of a text by which it is recognised

_SENTENCE_END = re.compile(r"""[.!?:](?:\s|$)|\\n|[\n<>"{}\u3002\uff01\uff1f\uff1a]""")


def sentences_in(text: str) -> list[str]:
    return list(filter(None, map(str.strip, _SENTENCE_END.split(text[:REACH]))))


def texts_in(answer: Answer) -> list[str]:
    """The answer's text and its calls' arguments. Each field of a JSON object is a text of its own.

    Nested values are left out if there is any other text: they spell out an action, which clients seldom quote.
    """
    objects = [arguments_of(call) for call in (Call("", "", answer.text), *answer.calls)]
    fields = [value for each in objects for value in each.values() if value and isinstance(value, str)]
    return fields or [text for each in objects for text in strings_in(each)]


def ends_of(text: str) -> tuple[int, int]:
    """Digests of a text's start and of its end. A client that rewrites an answer usually keeps one of them."""
    start, end = text[: 8 * END_LENGTH], reversed(text[-8 * END_LENGTH :])
    return digest(_first_letters(start)), digest(_first_letters(end))


def _first_letters(characters: Iterable[str]) -> str:
    return "".join(islice(filter(str.isalnum, characters), END_LENGTH))


def limited_to(known: Container[str], step: Step) -> Step:
    """The step's answer and reply, with every sentence left out that is not among `known`."""

    def kept(*texts: str) -> str:
        return "\n".join(sentence for text in texts for sentence in sentences_in(text) if sentence in known)

    return Step(Answer(kept(*texts_in(step.answer))), reply=kept(step.reply))

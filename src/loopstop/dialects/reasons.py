"""A provider's reason for an error, in a form that may be logged. Errors can quote the conversation and the key.

A word stays if it is one of the APIs' own, or a plain word that is nowhere in what was sent. All others are left out,
and so is any phrase that the request has too.
"""

import re
from collections.abc import Iterable

from loopstop.dialects.codec import fields_of, mapping, object_of, string, value_of

MAX_LENGTH = 300  # characters
PHRASE = 4  # words in a row that count as a quotation
LEFT_OUT = "…"

_PUNCTUATION = "'\"`.,:;!?()[]{}<>=-"
_PLAIN_WORD = re.compile(r"[A-Z]?[a-z]{1,19}|[A-Z]{1,12}|\d{1,7}")
_INDEX = re.compile(r"\d{0,2}")
_SEPARATOR = re.compile(r"[-_./:\[\]]+")
_WORDS = """a access adaptive additional after all allowed an and any api are argument array as assistant at auto
    available be before beta block blocks bound budget but by cache call calls can cannot chat choice codex completion
    completions config configuration content context conversation could deployment developer did different disabled do
    does effort empty enabled encrypted error exceeded exceeds exist expected extra failed field first follow following
    for format found from function functions greater has have header high id if image in include input inputs instead
    internal invalid is it item items key length less level limit lite long low max maximum may medium message messages
    minimal missing mode model models must name no none not number object of on one only openai or output overloaded
    parameter permitted please prefill prefix prompt provided rate reasoning remove request required requires response
    responses result role schema set should signature stop string support supported system text than that the thinking
    this to token tokens too tool tools turn turns type types unknown unsupported update use user using v1 valid value
    values was when which with without x xhigh you your"""
_API_WORDS = frozenset(_WORDS.split())


def reason_in(error: bytes, sent: bytes, secrets: Iterable[str], *, is_whole: bool) -> str:
    """`sent` is the request's body. Unless it `is_whole`, the provider holds more of the conversation."""
    fields = fields_of(sent)
    model = string(value_of(fields.get("model", b"null")))
    names = {name.lower() for name in (*fields, model)}
    private = b"\n".join([sent, *(secret.encode(errors="replace") for secret in secrets)]).lower()

    def is_private(text: str) -> bool:
        return text.strip(_PUNCTUATION).encode(errors="replace").lower() in private

    def may_stay(word: str) -> bool:
        # A path such as "messages.3.content" has indexes, but numbers alone could be a date or an address.
        pieces = {each for each in _SEPARATOR.split(word.lower()) if not _INDEX.fullmatch(each)}
        if word.lower() in names or _INDEX.fullmatch(word) or (pieces and pieces <= _API_WORDS):
            return True
        return is_whole and bool(_PLAIN_WORD.fullmatch(word)) and not is_private(word)

    words = _message_in(error)[: 2 * MAX_LENGTH].split()
    shown = [word if may_stay(word.strip(_PUNCTUATION)) else LEFT_OUT for word in words]
    for start in range(len(words) - PHRASE + 1):
        if is_private(" ".join(words[start : start + PHRASE])):
            shown[start : start + PHRASE] = [LEFT_OUT] * PHRASE
    return re.sub(f"{LEFT_OUT}( {LEFT_OUT})+", LEFT_OUT, " ".join(shown))[:MAX_LENGTH]


def _message_in(error: bytes) -> str:
    body = value_of(error)
    fields = mapping(body[0] if type(body) is list and body else body)  # Gemini sends a list
    inner = mapping(fields.get("error"))
    # OpenRouter passes on the provider's own error as text.
    passed_on = object_of(string(mapping(inner.get("metadata")).get("raw")).encode(errors="replace"))
    places = (mapping(passed_on.get("error")).get("message"), inner.get("message"), fields.get("error"))
    found = filter(None, map(string, (*places, fields.get("message"), fields.get("detail"))))
    return next(found, "") or error[: 2 * MAX_LENGTH].decode(errors="replace")

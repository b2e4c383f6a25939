"""Google takes a field's name in camel case or in snake case, and a single object in place of a list."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from loopstop.dialects.codec import Json, mapping, mappings, string

_UNDERSCORE = re.compile(r"_([a-z])")


def camel(value: Any) -> Json:
    """An object's fields, with their names in camel case."""
    return {_camel_name(name[:64]) if "_" in name else name: each for name, each in mapping(value).items()}


@lru_cache(maxsize=256)
def _camel_name(name: str) -> str:
    return _UNDERSCORE.sub(lambda found: found[1].upper(), name)


def objects_in(value: Any) -> Iterable[Json]:
    return [value] if type(value) is dict else mappings(value)


def json_schema_of(value: Any) -> Json:
    """Google's own schemas have their types in capitals, and say `nullable`."""
    schema = camel(value)
    if kind := string(schema.get("type")).lower():
        schema["type"] = [kind, "null"] if schema.get("nullable") else kind
    for name in ("minLength", "maxLength"):  # the JavaScript SDK writes them as text
        if (length := string(schema.get(name))[:9]).isdecimal():
            schema[name] = int(length)
    if "properties" in schema:
        schema["properties"] = {name: json_schema_of(each) for name, each in mapping(schema["properties"]).items()}
    if "items" in schema:
        schema["items"] = json_schema_of(schema["items"])
    if "anyOf" in schema:
        schema["anyOf"] = [json_schema_of(each) for each in mappings(schema["anyOf"])]
    return schema

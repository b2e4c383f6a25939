"""The two models, on llama.cpp at temperature 0."""

import argparse
import contextlib
import json
import os
import shelve
from collections.abc import Iterator, MutableMapping
from typing import NamedTuple

import httpx

from tests.clients.llama import llama_server

WEAK, STRONG = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM3-3B"
PRECISIONS = {WEAK: "Q8_0", STRONG: "Q4_0"}
ANSWER_OPENINGS = {WEAK: "", STRONG: "<think>\n\n</think>\n"}  # as its template turns thinking off
MAX_OUTPUT = 100  # tokens


class Completion(NamedTuple):
    text: str
    prompt_tokens: int
    output_tokens: int


class Models:
    def __init__(self, origins: dict[str, str], known: MutableMapping[str, tuple]) -> None:
        """`known` keeps the answers, so that one prompt has one answer under every condition, and is read once."""
        self._origins, self._known = origins, known

    def complete(self, model: str, messages: list[dict], grammar: str = "") -> Completion:
        openings = {"assistant": ANSWER_OPENINGS[model]}
        turns = [f"{each['role']}\n{openings.get(each['role'], '')}{each['content']}<|im_end|>\n" for each in messages]
        prompt = "<|im_start|>".join(["", *turns, f"assistant\n{ANSWER_OPENINGS[model]}"])
        body = {"model": model, "prompt": prompt, "grammar": grammar, "n_predict": MAX_OUTPUT}
        if (key := json.dumps(body)) not in self._known:
            answer = httpx.post(f"{self._origins[model]}/completion", json=body, timeout=None).raise_for_status().json()
            self._known[key] = answer["content"], answer["tokens_evaluated"], answer["tokens_predicted"]
        return Completion(*self._known[key])


def parser_for(description: str) -> argparse.ArgumentParser:
    """It has the options that `serving` reads."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--answers", metavar="FILE", help="keep the models' answers here, and reuse them in later runs")
    return parser


@contextlib.contextmanager
def serving(names: list[str], options: argparse.Namespace) -> Iterator[Models]:
    """The first use builds llama.cpp, and fetches and converts the models."""
    os.environ["LOOPSTOP_CLIENTS"] = "llama-cpp"
    with contextlib.ExitStack() as stack:
        known = stack.enter_context(shelve.open(options.answers)) if options.answers else {}
        servers = {name: llama_server(name, precision=PRECISIONS[name], threads=options.threads) for name in names}
        yield Models({name: stack.enter_context(server) for name, server in servers.items()}, known)

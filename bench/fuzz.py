"""Fuzzes the answer readers, the request readers or the configuration loader, under a memory cap.

    python bench/fuzz.py answers --seconds 600 [--exchanges EXCHANGES.jsonl.gz]

Inputs are valid samples, mutated as values and as bytes. Recorded exchanges (see exchanges.py) add to the samples.
An input that raises what it should not, breaks a promise or is slow is saved, and the exit status is 1.
"""

import argparse
import gzip
import json
import random
import re
import resource
import sys
import tempfile
import time
import traceback
from pathlib import Path

from loopstop.config import ConfigError, Options, load
from loopstop.dialects import DIALECTS
from loopstop.dialects.base import Amendments, TooDeepError, Tool, UnreadableError
from loopstop.guard.history.steps import Answer, Call
from loopstop.guard.spending.spend import Usage

SLOW = 1.0  # seconds of CPU for one input
ENDING = Answer("[loopstop] Out of time.", (Call("", "final_answer", '{"answer": "none"}'),))
ODD_VALUES = [None, True, 0, -1, 2**70, 1e308, "", " ", "\ud83d", "\0", [], {}, [[]], [None], [{}], {"type": []}]
ODD_VALUES += ["assistant", "tool", "tool_use", "item_reference", "shell_call", "call_loopstop" + "0" * 24]
ODD_BYTES = [b"\n", b"\r", b"\n\n", b"data:", b"\xef\xbb\xbf", b"\xff", b'"', b"\\", b"\\ud800", b"\0", b"9" * 5000]
ODD_BYTES += [b"[" * 2000, b"{", b"}", b",", b"=", b"-", b"e999", b"data: [DONE]\n\n"]
ODD_SETTINGS = ["-1", "0", "1e400", "nan", "inf", "9" * 30, "true", '""', '"\\u0000"', "[]", "[[1]]", "{}", "{a = 1}"]
ODD_SETTINGS += ["1979-05-27", '"1e999h"', '"http://["', '"http://a:99999"', '"~nobody-at-all/x"', '"*["', "1e-999999"]


def mutated_value(value, chance):
    """The value with one place in it replaced, dropped, doubled or buried."""
    if isinstance(value, (dict, list)) and value and chance.random() < 0.85:
        key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value, roll = value.copy(), chance.random()
        if roll < 0.1:
            del value[key]
        elif roll < 0.2 and isinstance(value, list):
            value.insert(chance.randrange(len(value)), value[key])
        else:
            value[key] = mutated_value(value[key], chance)
        return value
    return chance.choice([*ODD_VALUES, [value], {"text": value}, "BURIED"])


def mutated_json(data, chance):
    try:
        data = json.dumps(mutated_value(json.loads(data), chance)).encode()
    except (ValueError, RecursionError):
        return data
    depth = chance.randrange(900, 1010)  # around the limit, where one reading can succeed and the next fail
    return data.replace(b'"BURIED"', b"[" * depth + b"]" * depth)


def mutated_line(line, chance):
    if line.startswith(b"data:"):
        return b"data: " + mutated_json(line[5:], chance)
    if setting := re.match(rb"#? ?([\w.]+ = )", line):
        return setting[1] + chance.choice(ODD_SETTINGS).encode()
    return line.removeprefix(b"# ")


def mutated(data, chance):
    for _ in range(chance.choice((1, 1, 2, 4, 8))):
        roll, lines, start = chance.random(), data.split(b"\n"), chance.randrange(len(data) + 1)
        line = chance.randrange(len(lines))
        if roll < 0.07:
            data = data[:start] + data[start + chance.choice((1, 10, 1000)) :]
        elif roll < 0.15:
            data = data[:start] + chance.choice(ODD_BYTES) + data[start:]
        elif data.startswith(b"{"):
            data = mutated_json(data, chance)
        else:
            lines[line] = chance.choice(lines) if roll < 0.3 else mutated_line(lines[line], chance)
            data = b"\n".join(lines)
    return data


def check_answer(dialect, body, chance):
    request = DIALECTS[dialect].read("", b'{"messages": [], "contents": [], "stream": true}', "alt=sse")
    streamed, place = not body.startswith(b"{"), chance.randrange(len(body) + 1)
    whole, halves, cut = (request.reader(Amendments(), streamed) for _ in range(3))
    for reader, chunks in ((whole, [body]), (halves, [body[:place], body[place:]])):
        passed = b"".join(reader.take() for chunk in chunks if reader.feed(chunk))
        reader.close()
        assert passed + reader.release() == body, "bytes were lost"
        assert reader.answers() and len(reader.tail(100)) <= 100
    assert (whole.answers(), whole.usage) == (halves.answers(), halves.usage), "the reading depends on the split"
    cut.feed(body[:place])
    assert not streamed or cut.cut(ENDING, Usage()).answer.calls[-1].tool == "final_answer"


def check_request(dialect, body, chance):
    try:
        request = DIALECTS[dialect].read("", body)
    except (UnreadableError, TooDeepError):
        return
    for index in range(len(request)):
        request.message(index), request.prefix(index + 1)
    request.instructions(), request.tools(), request.response_schema(), request.text_size()
    request.synthesize(ENDING, Usage())
    detour = request.detour(b"", ENDING)
    choices = {
        "notices": ((chance.randrange(len(request) + 1), "Mind."), (len(request), "Mind more.")),
        "max_output": 100,
        "detour": chance.choice((detour.whole, detour.lasting)) if detour else b"",
        **dict.fromkeys(("add_tool", "only_tool"), Tool("finish")),
        **dict.fromkeys(("no_tools", "ask_usage", "scrub", "aside"), True),
    }
    amendments = Amendments(**{name: value for name, value in choices.items() if chance.random() < 0.4})
    try:
        amended = request.amend(amendments, chance.choice(("localhost", "api.openai.com", "api.mistral.ai")))
        assert DIALECTS[dialect].read("", amended).model == request.model, "a field was lost"
    except TooDeepError:
        assert body.count(b"[") > 800


def check_config(folder, source, _):
    file = Path(folder, "loopstop.toml")
    file.write_bytes(source)
    try:
        load(Options(config=file)).policy.tool("search")
    except ConfigError as error:
        assert str(file) in str(error), "the message does not name the file"


def own_exchanges():
    for dialect, kind in DIALECTS.items():
        if kind.variant_of:  # it needs its cloud's path
            continue
        for stream in (False, True):
            turns = [{"role": role, "content": [{"type": "text", "text": "Hi."}]} for role in ("user", "assistant") * 2]
            request = {"model": "m", "stream": stream, "input" if dialect == "responses" else "messages": turns}
            if dialect == "gemini":
                request = {"contents": [{"role": role, "parts": [{"text": "Hi."}]} for role in ("user", "model") * 2]}
            body = kind.read("", json.dumps(request).encode(), "alt=sse" * stream).synthesize(ENDING, Usage()).body
            yield {"protocol": dialect, "request": request, "body": body.decode()}


def samples_of(args, folder):
    if args.target == "config":
        files = [file.read_bytes() for file in sorted((Path(__file__).parents[1] / "config").glob("*.toml"))]
        uncommented = [re.sub(rb"(?m)^# ?(?=\[|[\w.]+ = )", b"", source) for source in files]
        return [(folder, re.sub(rb"(?m)^(#.*)?\n", b"", source)) for source in files + uncommented]
    exchanges = list(own_exchanges())
    if args.exchanges:
        with gzip.open(args.exchanges) as lines:
            exchanges += [json.loads(line) for line in lines if len(line) < 30_000]
    if args.target == "answers":
        return [(each["protocol"], each["body"].encode()) for each in exchanges]
    return [(each["protocol"], json.dumps(each["request"]).encode()) for each in exchanges if each["request"]]


CHECKS = {"answers": check_answer, "requests": check_request, "config": check_config}


def main(args, folder):
    resource.setrlimit(resource.RLIMIT_DATA, (args.megabytes << 20,) * 2)
    samples, chance, findings, count = samples_of(args, folder), random.Random(args.seed), set(), 0
    deadline = time.monotonic() + args.seconds
    while time.monotonic() < deadline:
        context, sample = chance.choice(samples)
        data, count, began = mutated(sample, chance), count + 1, time.process_time()
        try:
            CHECKS[args.target](context, data, chance)
            assert time.process_time() - began < SLOW, "slow"
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            if (place := f"{frame.filename}:{frame.lineno}") not in findings:
                findings.add(place)
                with tempfile.NamedTemporaryFile(prefix=f"fuzz-{args.target}-", delete=False) as saved:
                    saved.write(data)
                print(f"{place}: {error!r:.200} ({context}, {saved.name})", flush=True)
    print(f"{args.target}: {count:,} inputs, {len(findings)} findings")
    return int(bool(findings))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target", choices=CHECKS)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--megabytes", type=int, default=512)
    parser.add_argument("--exchanges")
    parser.add_argument("--seed", type=int, default=0)
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(parser.parse_args(), scratch))

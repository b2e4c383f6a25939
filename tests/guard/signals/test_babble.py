import base64
import json
import random

import pytest

from loopstop.guard.history.steps import Task
from loopstop.guard.policy import BALANCED
from loopstop.guard.progress.assess import assess_task
from loopstop.guard.progress.seen import Seen
from loopstop.guard.signals.babble import DATA_LIMIT, FIRST_LOOK, LONG_LIMIT, PROSE_LIMIT, UNIT_LIMIT, Babble
from loopstop.guard.steering import CHECK_EVERY
from tests.guard.scripts import prose

LENGTH = LONG_LIMIT + 12_000
SENTENCES = {
    "english": "I should run the tests.|Wait, the build comes first.|No.|Let me open `src/app.py` at line 42.|Or not?",
    "chinese": "我再试一次。|等等\uff0c先看配置。|不对。|现在开始写文件。|还是先运行测试吧\uff01",
    "japanese": "もう一度確認します。|いや、設定が先です。|では書きます。|テストを実行しましょう。",
    "korean": "다시 확인하겠습니다.|아니, 설정이 먼저입니다.|이제 파일을 씁니다.",
    "thai": "ฉันจะลองอีกครั้ง|เดี๋ยวก่อน ต้องดูการตั้งค่าก่อน|ตอนนี้จะเขียนไฟล์แล้ว|ไม่ใช่",
    "hindi": "मैं फिर से जाँच करता हूँ।|रुको, पहले सेटिंग देखनी है।|अब फ़ाइल लिखता हूँ।|नहीं।",
    "arabic": "سأحاول مرة أخرى.|انتظر، الإعدادات أولا.|هل أكتب الملف الآن؟|سأشغل الاختبارات.",
}
PHRASES = ["The parcel came late.", "Works well. Would buy again.", "It broke after a week, sadly.", "Good value."]
NAMES = ["Ann", "Bo", "Carla", "Dev", "Emil", "Fay", "Gus", "Hana"]


def cut_at(text, start=0, task="Do the work."):
    """Where a stream of this text would be cut. The odd stride makes checks land inside words and escapes."""
    babble = Babble()
    babble.add(assess_task(Task(task), BALANCED, Seen()))
    for end in range(start, len(text), CHECK_EVERY + 3):
        if babble.verdict_on_stream(end, lambda size, end=end: text[max(end - size, 0) : end]):
            return end
    return None


def drawn(choices, length=LENGTH):
    return "".join(random.Random(0).choices(choices, k=length // min(map(len, choices))))[:length]


def as_arguments(text):
    return json.dumps({"path": "out.txt", "content": text})


def rows(template):
    rng = random.Random(0)
    return "".join(template.format(n=n, name=rng.choice(NAMES), phrase=rng.choice(PHRASES)) for n in range(2500))


def grid(cells, gap, side=128):
    rng = random.Random(0)
    weights = [50] + [1] * (len(cells) - 1)
    return "\n".join(gap.join(rng.choices(cells, weights, k=side)) for _ in range(400))[: 2 * LENGTH]


UNIFORM = {
    "zeros": json.dumps([[0] * 128] * 128),
    "false": grid(["false"], " "),
    "null": grid(["null"], ", "),
    "letters": grid("GWTSRMFDLP", ""),
    "dots": grid(".#@k", ""),
    "spaced dots": grid(".WT", " "),
    "words": grid(["grass", "water", "sand"], " "),
    "chinese tiles": grid("草水山", ""),
    "thai tiles": grid(["หญ้า", "น้ำ"], " "),
    "emoji": grid("🟩🟦", ""),
    "csv": "Ann Lee,London,The parcel came late.\n" * 1500,
    "objects": json.dumps([{"note": "Nothing to report. All is well."}] * 1500),
    "strings": json.dumps(["Nothing to report."] * 2500, indent=0),
    "base64": base64.b64encode(bytes(70_000)).decode(),
    "wrapped base64": base64.encodebytes(bytes(70_000)).decode(),
    "flat zeros": json.dumps([0] * 32_000),
    "bytes": "0x00, " * 16_000,
    "empty tiles": json.dumps([["grass"] * 100] * 100),
    "art": "/\\_/\\ ( o.o ) ~~~ .\n" * 2500,
}
HEALTHY = {
    "prose": prose("long", 1200).replace("\n", ". "),
    "song": "".join(prose(n, 1) + ".\n" + "Row us home, the tide is high.\n" * 4 for n in range(300)),
    "log": rows("09:{n:04} INFO The heartbeat is fine.\n"),
    "tests": rows("def test_{n}():\n    assert check({n})\n\n"),
    "numbered": rows("{n}. {phrase}\n"),
    "table": rows("| {name} | {phrase} |\n"),
    "sample csv": rows('{name},"{phrase}"\n'),
    "sample tsv": rows("{name}\t{phrase}\n"),
    "sample yaml": rows("- name: {name}\n  review: {phrase}\n"),
    "sample sql": rows("INSERT INTO reviews VALUES ('{name}', '{phrase}');\n"),
    "sample list": rows("  - {phrase}\n"),
    "sample chat": rows("{name}: {phrase}\n"),
    "sample html": rows("<li>{phrase}</li>\n"),
}


@pytest.mark.parametrize("gap", [" ", "\n\n"])
@pytest.mark.parametrize("language", SENTENCES)
def test_dithering_among_a_few_sentences_is_cut(language, gap):
    text = prose("opening") + drawn([sentence + gap for sentence in SENTENCES[language].split("|")])
    assert PROSE_LIMIT <= cut_at(text) <= PROSE_LIMIT + 4_000
    assert cut_at(as_arguments(text))


@pytest.mark.parametrize(
    "passage", ["Let me look again. ", "我再试一次。", prose("long", 25).replace("\n", ".\n") + ".\n"]
)
def test_a_passage_that_repeats_exactly_is_cut(passage):
    text = passage * (LENGTH // len(passage))
    assert cut_at(text) <= (PROSE_LIMIT if len(passage) < 500 else LONG_LIMIT) + 2 * CHECK_EVERY


@pytest.mark.parametrize("line", ["I will not talk in class.", "我不在课堂上说话。"])
def test_a_line_that_the_task_dictates_may_be_written_a_thousand_times(line):
    assert cut_at(f"{line}\n" * 1000, task=f"Write this out 1,000 times: {line}") is None
    assert cut_at(f"{line}\n" * 1000)


@pytest.mark.parametrize("piece", ["\n", "\\r", " ", "and ", "!"])
def test_blanks_or_one_word_without_end_are_cut(piece):
    assert cut_at(piece * LENGTH) <= LONG_LIMIT + 2 * CHECK_EVERY


@pytest.mark.parametrize(
    "units",
    [
        ["item\n\n"],
        ["item <br> "],
        ["item, "],
        ["| item |\n"],
        ["<p></p>"],
        ["项目\n"],
        ["🙂\n"],
        ["--\n"],
        ['    if (row === null) {\n        return "none";\n    }\n'],
        [prose("long unit", 90).replace(" ", ";")],
        ["item\n", "item\n\n", "item  ", "item\t"],
    ],
    ids=range(11),
)
def test_one_unit_without_end_is_cut_whatever_separates_it(units):
    text = prose("opening") + drawn(units, UNIT_LIMIT + 20_000)
    for written in (text, as_arguments(text)):
        assert cut_at(written, len(written) - 5_000)


@pytest.mark.parametrize(
    ("line", "times"), [("I will not talk in class, nor in the long hall.\n", 2000), ("hello ", 10_000)]
)
def test_what_the_task_dictates_may_be_long_but_not_endless(line, times):
    task, endless = f"Write this out {times} times: {line}", line * 15_000
    assert cut_at(line * times, task=task) is None
    assert cut_at(endless, len(endless) - 2_000, task)


def test_dithering_that_quotes_code_is_cut():
    assert cut_at("    Hmm, that needs another argument.\n    `load(path, *, mode=None)` -> `load(path, mode)`\n" * 500)


@pytest.mark.parametrize("name", [*UNIFORM, *HEALTHY])
def test_repetitive_content_that_was_asked_for_passes(name):
    text = (UNIFORM | HEALTHY)[name]
    assert cut_at(text) is None
    assert cut_at(as_arguments(text)[:300_000]) is None


def test_a_grid_of_256_by_256_passes():
    text = as_arguments(json.dumps([[False] * 256] * 256, indent=2))
    assert cut_at(text, len(text) - 10_000) is None


@pytest.mark.parametrize("choices", [["0, "], ['{"a": 1}, ', '{"b": null}, '], ["go on\n", "stop\n"]])
def test_endless_uniform_output_is_cut_at_the_limit(choices):
    text = drawn(choices, DATA_LIMIT + 5_000)
    assert DATA_LIMIT <= cut_at(text, DATA_LIMIT - 5_000) <= DATA_LIMIT + 3 * CHECK_EVERY


def test_rows_that_keep_counting_are_never_repetition():
    text = "".join(f"{n},0,0,0\n" for n in range(100_000))
    assert cut_at(text, DATA_LIMIT) is None


def test_healthy_text_gets_only_the_shortest_look():
    text, sizes = HEALTHY["prose"][: UNIT_LIMIT - 1], []
    Babble().verdict_on_stream(len(text), lambda size: sizes.append(size) or text[-size:])
    assert sizes == [FIRST_LOOK]

import random

from loopstop.guard.history.sentences import ends_of
from loopstop.guard.progress.words import packed, unpacked, words_of

PIECES = ["Word", "it", "42", " ", ", ", "\n", "\u2019", "\u2014", "\u00a0", "\U0001f600", "\u2126", "\ud83d", "\u00e9"]


def test_a_text_has_the_same_words_whatever_script_follows_it():
    for seed in range(500):
        generator = random.Random(seed)
        text = "".join(generator.choices(PIECES[: generator.randint(6, len(PIECES))], k=12))
        assert words_of(f"{text} \u044f") == [*words_of(text), "\u044f".encode()], text


def test_codes_come_back_as_they_were_packed():
    for size in range(300):
        codes = set(random.Random(size).sample(range(2**16), size))
        assert set(unpacked(packed(codes))) == set(unpacked(packed(codes, "I"), "I")) == codes


def test_the_ends_of_a_text_are_the_same_whatever_its_punctuation():
    assert ends_of("I\u2019ll look \u2014 d\u00e9j\u00e0 vu!") == ends_of("I'll look, d\u00e9j\u00e0 vu.")
    assert ends_of("I'll look") != ends_of("I'll cook")

"""How much a result says that is new, once echoes and learned noise are set aside.

A place in a result is known by the two old words before it. When a call comes again and its result differs in only a
few places, those are noise from then on, whatever they hold: a process id, a token meter, a nonce.
"""

from binascii import crc_hqx
from collections.abc import Iterable
from collections.abc import Set as AbstractSet

from msgspec import Struct

from loopstop.guard.progress.words import is_figure, words_in

MAX_NOISY_WORDS = 4  # in one place, figures aside: more are a new sentence, even where noise used to stand
MAX_NOISY_FIGURES = 24  # in one place of one piece; an id with a date and a time has a dozen


class Novelty(Struct, frozen=True):
    count: int  # new words; all the figures in one place count as one
    words: int = 0  # those that are no figures
    places: frozenset[int] = frozenset()  # where they stand, if that could be noise


def novelty_of(
    pieces: Iterable[bytes], known: AbstractSet[int], noise: AbstractSet[int], start: int, enough: int
) -> Novelty:
    """`known` has the codes of old words. `start` tells this call's beginnings of a line from those of others.

    It stops counting once there are more than `enough` new words.
    """
    words: dict[int, set[bytes]] = {}
    figures: dict[int, int] = {}
    certain = 0  # new words that are no noise
    first_place = start * 32 % 2**16  # as if both words before were `start`
    for piece in pieces:
        last, place = start, first_place
        in_piece: dict[int, int] = {}
        for word in words_in(piece):
            code = crc_hqx(word, 0)
            if is_figure(word):
                if code not in known:
                    in_piece[place] = in_piece.get(place, 0) + 1
                    figures[place] = max(figures.get(place, 0), in_piece[place])
            elif code in known:
                last, place = code, (last * 31 + code) % 2**16
            elif word not in (there := words.setdefault(place, set())):
                there.add(word)
                if (certain := certain + (place not in noise)) > enough:
                    return Novelty(certain, certain)
    count, wording, places = 0, 0, set()
    for place in words.keys() | figures.keys():
        new_words, new_figures = len(words.get(place, ())), figures.get(place, 0)
        is_small = new_words <= MAX_NOISY_WORDS and new_figures <= MAX_NOISY_FIGURES
        if not (is_small and place in noise):
            count += new_words + (bool(new_figures) if is_small else new_figures)
            wording += new_words
            places |= {place} if is_small else set()
    return Novelty(count, wording, frozenset(places))

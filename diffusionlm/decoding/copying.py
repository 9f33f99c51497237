"""Guessing what comes next by finding the latest tokens earlier in the context."""

from collections.abc import Sequence

MATCH_LENGTHS = (0, 1, 2, 3, 4, 6, 8, 12, 16)


def searchable(tokens: Sequence[int]) -> str:
    """A character for each token, so that `str.rfind` can do the search."""
    return "".join(map(chr, tokens))


def copy_after(text: str, end: int, count: int) -> tuple[list[int], int]:
    """`count` tokens to follow `text[:end]`, and the match's length as an index into `MATCH_LENGTHS`.

    They followed the latest of the longest matches. A copy that reaches `end` goes round again.
    """
    source, match = end - 1, 0
    for length in MATCH_LENGTHS[1:]:
        found = text.rfind(text[end - length : end], 0, source) if length < end else -1
        if found < 0:
            break
        source, match = found + length, match + 1
    return [ord(text[source + i % (end - source)]) for i in range(count)], match


def copy_chance(match: int, offset: int) -> float:
    """About how often a copy goes on being right, once `offset` of its tokens have been."""
    return 1 - 1.5 / (MATCH_LENGTHS[match] + offset + 1) if match else 0.0

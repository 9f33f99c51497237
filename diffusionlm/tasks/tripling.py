"""Multiply a long number by three. Each digit of the answer depends on a carry from the digits after it."""

import random

DIGITS = 33
ANSWER_DIGITS = DIGITS + 1


def tripling_problems(count: int, seed: int) -> list[dict[str, str]]:
    """Distinct prompts with their completions, so that any two slices are disjoint."""
    rng, numbers = random.Random(seed), dict[int, None]()
    while len(numbers) < count:
        numbers[rng.randrange(10**DIGITS // 3 + 1, 10**DIGITS)] = None
    return [{"prompt": f"3*{number}=", "completion": str(3 * number)} for number in numbers]

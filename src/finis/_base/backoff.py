"""How long to wait before trying again."""

import random


def backoff(failures: int, *, first: float, most: float) -> float:
    """Seconds to wait after that many failures in a row (one or more).

    Jitter keeps objects that failed together, in one outage, from all retrying together.
    """
    return min(most, first * 2.0 ** min(failures - 1, 32)) * random.uniform(0.8, 1.0)

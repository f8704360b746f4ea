"""How often a healthy sampler would repeat itself as much. Neither test assumes that the model's answers vary."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence


def against_control(texts: Sequence[str], control: Sequence[str]) -> float:
    """If both came from one distribution, the exact chance that `texts` got so few distinct ones of the pool."""
    ways = Counter({(0, 0): 1})  # to take so many samples, of so many distinct texts
    for copies in Counter([*texts, *control]).values():
        before, ways = ways, Counter()
        for (taken, distinct), count in before.items():
            for more in range(min(copies, len(texts) - taken) + 1):
                ways[taken + more, distinct + (more > 0)] += count * math.comb(copies, more)
    as_few = sum(ways[len(texts), distinct] for distinct in range(len(set(texts)) + 1))
    return as_few / math.comb(len(texts) + len(control), len(texts))


def against_logprobs(texts: Sequence[str], most_log_chances: Mapping[str, float]) -> float:
    """A bound on the chance that any text as unlikely as one of these comes as often.

    Texts of chance at most p come k times in n with chance at most C(n, k) p^(k-1), and k has under n values.
    """
    size = len(texts)
    bounds = [
        size * math.comb(size, times) * math.exp((times - 1) * most_log_chances[text])
        for text, times in Counter(texts).items()
        if text in most_log_chances
    ]
    return min([1.0, *bounds])

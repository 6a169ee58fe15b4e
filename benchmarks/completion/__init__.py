"""Matrix completion: `python -m benchmarks completion` times it, and `__main__` measures errors."""

from benchmarks.completion import drift, gaps, paper, ratings


def cases(options):
    for part in drift, paper, gaps, ratings:
        yield from part.cases(options)

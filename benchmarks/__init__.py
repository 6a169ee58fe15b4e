"""Benchmarks of ofwjax beside its peers. Run `python -m benchmarks --help`."""

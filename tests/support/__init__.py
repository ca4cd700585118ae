"""Builders and real parts that the tests and the benchmarks share."""

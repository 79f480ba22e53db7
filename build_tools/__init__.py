"""Building the wheel, and benchmarks against other engines. None of it is installed."""

"""Workloads, profiles and machine checks, for `ktiree bench`, `ktiree tune` and the benchmarks."""

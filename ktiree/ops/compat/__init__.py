"""Operators that only other engines use."""

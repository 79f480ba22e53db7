"""Tools that build the wheel and benchmark ktiree against other engines. They are not installed."""

"""What `ktiree bench --report` and `ktiree tune` measure, with the installed modules alone."""

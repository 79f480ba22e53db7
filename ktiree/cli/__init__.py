"""The `ktiree` command. Each subcommand imports the engine itself, so that `--help` is instant."""

"""The subcommands. Each imports what it needs, so that `--help` is quick."""

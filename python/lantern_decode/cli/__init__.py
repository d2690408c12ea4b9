"""The `lantern` command: a module a subcommand."""

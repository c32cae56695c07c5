"""The `beamzero` command: one thin module per subcommand."""

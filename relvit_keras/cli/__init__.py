"""The `relvit` command: argument parsing and printing."""

"""The `xopt` command."""

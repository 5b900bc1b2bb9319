"""The `funcgrad` command."""

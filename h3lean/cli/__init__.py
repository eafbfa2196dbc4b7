"""The `h3lean` command."""

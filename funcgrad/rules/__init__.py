"""One pure rule for each check of an audit."""

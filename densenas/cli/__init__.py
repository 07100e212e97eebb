"""The command line: arguments in, rich out."""

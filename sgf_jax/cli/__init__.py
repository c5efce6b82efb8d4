"""The `sgf` command, which parses flags, calls the library and prints the results."""

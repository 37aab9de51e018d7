"""The server processes themselves: which are alive, when none was, and what each has yet to record."""

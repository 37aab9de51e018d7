"""What adding a server process costs."""

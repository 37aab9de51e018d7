"""Which endpoint each live attempt uses, and how many use each endpoint."""

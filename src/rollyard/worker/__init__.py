"""Leases attempts and runs them. It goes into users' images: standard library, Python 3.9, relative imports."""

"""Reading job files and task files."""

"""Small helpers that every part may use, and that import no other part."""

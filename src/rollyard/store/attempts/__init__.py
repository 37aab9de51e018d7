"""Leasing attempts, and judging them when they end."""

"""Handing complete groups to trainers."""

"""Validation and preparation of a user's annotations."""

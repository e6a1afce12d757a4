"""How a rewrite of a user's loop says no."""


class Declined(Exception):
    """Holds the reason, in words for the report."""

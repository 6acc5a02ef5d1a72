"""Number formats and the arithmetic on them. Nothing here knows about graphs."""

"""What went wrong, where first, and what to do about it."""

"""Settings that win back lost digits, and their trials."""

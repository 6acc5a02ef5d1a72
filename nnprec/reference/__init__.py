"""The true values, which of them are judged, and the check on them by mpmath."""

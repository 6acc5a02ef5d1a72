"""Running a graph: exactly for the reference, or rounding where a precision table says."""

"""Does a run meet its budget? That is a function of the measurement and the budget alone."""

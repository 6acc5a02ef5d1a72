"""The cheapest mix of formats that meets a budget. `search.py` has the method."""

"""The cheapest mix of dtypes that meets a budget: priced, solved for, and confirmed."""

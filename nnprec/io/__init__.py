"""Users' files in, plans and models out."""

"""The user's own model, and how it is borrowed for a call and then left as it was."""

"""One folder for each question that a user asks. They return data and never print."""

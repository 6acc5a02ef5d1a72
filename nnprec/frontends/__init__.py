"""From a user's model to a graph: one folder for each kind of model, over what they share."""

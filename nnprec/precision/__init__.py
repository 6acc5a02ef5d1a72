"""The `precision:` keys, the recipes, and the table of roundings that they resolve to."""

"""How many digits does each layer keep and lose, and why?"""

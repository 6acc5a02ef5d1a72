"""Does a run meet its budget, and its baseline?"""

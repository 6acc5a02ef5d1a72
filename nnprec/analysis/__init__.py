"""Digits, variance, findings, budgets and plans. These return data and never print."""

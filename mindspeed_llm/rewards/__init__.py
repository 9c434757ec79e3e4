"""Reward functions: finding them, and calling them on completions. Imports nothing heavy."""

"""The commands: their flags, their checks, and launching them."""

"""Generating and scoring with a model that lies across ranks."""

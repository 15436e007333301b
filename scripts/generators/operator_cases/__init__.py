"""Recipes for random single-operator cases."""

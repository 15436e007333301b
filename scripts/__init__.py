"""The project's scripts. Run each from the repository's root, as `python -m scripts.checks.api`."""

"""Frit against PyTorch on a GPU, over many families of models."""

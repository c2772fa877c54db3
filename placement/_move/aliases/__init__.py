"""Keeps a module's plain attributes sharing memory with its weights, and with each other."""

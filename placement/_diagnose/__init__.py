"""Answers "where is it?", "which tensor is in the wrong place?" and "why the CPU?"."""

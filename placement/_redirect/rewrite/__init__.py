"""Changes a program's syntax as it loads. Nothing here imports torch."""

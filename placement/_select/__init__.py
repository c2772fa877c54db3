"""From what the user wrote to one device of one vendor."""

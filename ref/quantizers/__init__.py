"""From floats to the codes and scales of a format."""

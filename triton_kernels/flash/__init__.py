"""The parts of the attention kernel."""

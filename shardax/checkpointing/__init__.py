"""Training state on disk: everything that touches Orbax, and rank records."""

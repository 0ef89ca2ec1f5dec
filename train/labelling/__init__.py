"""Which labels to doubt, and which pairs to label next."""

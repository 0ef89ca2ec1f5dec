"""The parts of the `style` job."""

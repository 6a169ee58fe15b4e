"""Online methods, as optax transformations over one kernel."""

"""skiptile inside other libraries. Each module needs its own, so import it by name."""

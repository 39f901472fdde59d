"""What the user asked for: flags, ini keys and markers, and which tests they jail."""

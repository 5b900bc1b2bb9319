"""Finding, saving and restoring what belongs to the user, and the memory that is free."""

"""What stays with the caller and is lent to the module, and the stand-ins for it in the jail."""

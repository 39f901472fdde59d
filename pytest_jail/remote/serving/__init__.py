"""What runs inside the jail. Nothing here is trusted by the outside."""

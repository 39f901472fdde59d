"""Reading the OCI runtime specification's files."""

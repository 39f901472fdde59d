"""What a jail sees of the file system, as data and as the steps that mount it."""

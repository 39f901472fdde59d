"""What a module would share with its caller in one process, and so is kept in step with its jail."""

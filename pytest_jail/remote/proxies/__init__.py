"""What stands outside for the modules, classes and objects that stay in the jail."""

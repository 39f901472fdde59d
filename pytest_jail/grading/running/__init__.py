"""Running the tests on one solution, and watching how they use it."""

"""System calls that Python cannot make safely or fast enough. What to call is decided elsewhere."""

"""All that passes between a jail and pytest: the messages, their checks, output and the keyboard."""

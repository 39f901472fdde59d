"""A jail's processes: its init, and how a payload enters and gives up its privileges."""

"""A jail's processes: the helper, the init, and how a payload enters and gives up its privileges."""

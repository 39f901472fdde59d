"""What a jail wrote: reading it safely, comparing it, freezing it and carrying it out."""

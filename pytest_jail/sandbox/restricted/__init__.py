"""Jails for hosts with no namespaces. They share the host's files, pids and network, and are restricted.

    isolation   files                          other processes and the network
    landlock    Landlock, and the monitor      a spare uid or the monitor; the monitor
    user        file modes, for a spare uid    a spare uid; the monitor

Each jail has a folder of its own, with its temporary directory, its home and its shared memory.
"""

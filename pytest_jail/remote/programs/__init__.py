"""Running a submission as a program. The server in its jail starts the process, and holds its pipes.

So a program has the limits, the files and the replay that a call has.
"""

"""The monitor: a process that does for a run's jails what a cgroup or a namespace would have.

    supervisor ── orders ── monitor ── /proc ───────────── meters memory, CPU time, tasks and files
                               ├── seccomp listeners ───── decides the calls that a filter cannot
                               └── a line to each init ─── reads a caller's memory, which needs an ancestor

A run has one only if it lacks a cgroup controller or namespaces. If it dies, the calls that it would decide
fail, and the inits that have a line to it kill their jails.
"""

"""Running a test in a jail with plain pytest's results.

pytest forks part-way through a test's setup hook, once the wide fixtures exist. The fork finishes
that hook and runs the call and teardown hooks, and sends each report out as data.

    pytest (dispatch, attempt, child, receiver)          the jail (jailed_test, channel/sender)
    setup hook: skip marks, wide fixtures, fork  ----->  the rest of the setup hook
    log the setup report                         <-----  report, warnings, logs, output
                                                 <-----  call hook, report
                                                 <-----  teardown hook, report, exit
    empty the jail, take the verdict, log the call
    teardown hook: wide fixtures; log the teardown

The jail waits for pytest only if it has printed something or run a subprocess, so the two sides overlap.
"""

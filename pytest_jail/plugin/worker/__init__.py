"""``--jail-scope=worker``: each xdist worker's whole session runs in one jail.

    controller                  worker's process                      the jail
    (controller)                (supervisor, collection, case)        (inside)
                                imports the initial conftests, forks
    test ids         <-execnet- checks        <-----channel------     configure, collect
    tests to run     -execnet-> sets limits   ------channel----->     the test's whole protocol
    reports          <-execnet- checks, adds  <-----channel------     reports, warnings, output
                                the verdict

The connection to the controller never goes in. After a kill the same supervisor forks again, and the
new session collects again and takes the next test, so xdist's schedulers never see a crash.
"""

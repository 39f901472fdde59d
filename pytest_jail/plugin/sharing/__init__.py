"""Jails that outlast a test: one for a module, or one for the tests that use a live fixture.

A wide fixture is *live* if it holds what a fork cannot copy. That shows only once it is set up, so:

    pytest (placement)                                    a jail (shared_jails, shared_inside)
    fork an idle copy, the origin
    set the fixture up, and watch it
    it is not live: keep it, and end the copy
    it is live: tear it down, and fork the origin  ---->  set it up, for the first time in this memory
    send each test that needs it                   ---->  run the test, and wait for the next
    when its scope ends, or a test outside needs it ---->  tear it down, and exit

So there is one copy of it at a time. After a kill the origin is forked again.
"""

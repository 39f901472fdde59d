"""The files that tests and an untrusted module have in common.

Each side has its own copy, at the same path. Changes go in before a call, and come out after it. Nothing is
mounted: a link or FIFO that the module left there would catch the test that opens it.

    the shared root       tests-*/       under grade, the copy of the tests
                          run-*/         what tempfile and tmp_path make, on both sides
                          run-*/work/    the working directory of both. Inside, it holds the submission
"""

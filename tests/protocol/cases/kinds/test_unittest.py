import asyncio
import os
import shutil
import tempfile
import unittest
from pathlib import Path


def setUpModule():
    print("module up")


def tearDownModule():
    print("module down")


class TestCase(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        print("class up")
        cls.folder = tempfile.mkdtemp()
        cls.addClassCleanup(shutil.rmtree, cls.folder)
        Path(cls.folder, "data").write_text("made outside")

    @classmethod
    def tearDownClass(cls):
        print("class down")

    def setUp(self):
        print("up")
        self.addCleanup(print, "cleanup")

    def tearDown(self):
        print("down")

    def test_class_files(self):
        self.assertEqual(Path(self.folder, "data").read_text(), "made outside")

    def test_fails(self):
        self.assertEqual([1, 2], [1, 3])

    def test_subtests(self):
        for number in range(4):
            with self.subTest("odd", number=number):
                self.assertFalse(number % 2)

    def test_skips(self):
        self.skipTest("not today")

    @unittest.expectedFailure
    def test_expected_failure(self):
        self.fail()

    @unittest.expectedFailure
    def test_unexpected_success(self):
        pass


class TestNamedTemporaryFile(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.path = Path(tempfile.gettempdir(), f"named-{os.getpid()}")

    @classmethod
    def tearDownClass(cls):
        assert cls.path.parent == Path(tempfile.gettempdir())

    def test_it(self):
        assert self.path.parent == Path(tempfile.gettempdir())
        self.path.touch()
        self.path.unlink()


class TestTwoErrors(unittest.TestCase):
    def tearDown(self):
        raise OSError("second")

    def test_it(self):
        raise KeyError("first")


class TestAsynchronous(unittest.IsolatedAsyncioTestCase):
    async def test_it(self):
        await asyncio.sleep(0)

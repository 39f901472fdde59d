import pytest


class Line(pytest.Item):
    def setup(self):
        print("line up")

    def teardown(self):
        print("line down")

    def runtest(self):
        if self.name != "good":
            raise ValueError(self.name)

    def repr_failure(self, excinfo):
        return f"not good: {excinfo.value}"

    def reportinfo(self):
        return self.path, 0, self.name


class Lines(pytest.File):
    def collect(self):
        return [Line.from_parent(self, name=name) for name in self.path.read_text().split()]


def pytest_collect_file(parent, file_path):
    return Lines.from_parent(parent, path=file_path) if file_path.suffix == ".lines" else None

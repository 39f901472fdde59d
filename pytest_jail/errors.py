"""The exceptions. Bad input, a limit that was hit and a jail that broke share no base class."""


class SettingError(ValueError):
    """A setting's name or value is wrong."""


class JailError(Exception):
    """The jail itself failed, which says nothing about the code in it."""


class HostError(JailError):
    """This host cannot give what was asked for. The message names the cause and the fix."""


class ImageError(JailError):
    """An image is corrupt, too large or not for this machine, or could not be unpacked."""


class Killed(Exception):
    """The code in a jail broke a limit or died."""


class OutOfMemory(Killed):
    """The kernel killed a process because the jail reached its ``memory`` limit."""


class TimedOut(Killed):
    """The jail ran past its ``timeout``."""


class CpuTimeExceeded(Killed):
    """The jail's processes together used up their ``cpu_time``."""


class OutputExceeded(Killed):
    """The jail printed more than its ``output`` limit."""


class Crashed(Killed):
    """The code died of a signal, or exited without a result."""


class Throttled(Killed):
    """The ``cpus`` quota held the jail back, under ``on_throttle="fail"``."""

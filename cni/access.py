"""Windows access lists. What is made under C:\\ would otherwise let any user add files to it."""

import ctypes
import sys
from functools import cache

assert sys.platform == "win32"

ADMINISTRATORS_ONLY = "D:P(A;;GA;;;SY)(A;;GA;;;BA)"
_PRIVATE_DIRECTORY = "D:P(A;OICI;FA;;;SY)(A;OICI;FA;;;BA)(A;OICI;FA;;;OW)"
_USERS_MAY_READ = "(A;OICI;0x1200a9;;;BU)"


class SecurityAttributes(ctypes.Structure):
    _fields_ = (
        ("nLength", ctypes.c_uint32),
        ("lpSecurityDescriptor", ctypes.c_void_p),
        ("bInheritHandle", ctypes.c_int32),
    )


@cache
def attributes(sddl: str) -> SecurityAttributes:
    """Build security attributes from SDDL. They are cached and never freed: there are three."""
    descriptor = ctypes.c_void_p()
    advapi32 = ctypes.WinDLL("advapi32", use_last_error=True)
    convert = advapi32.ConvertStringSecurityDescriptorToSecurityDescriptorW
    if not convert(sddl, 1, ctypes.byref(descriptor), None):
        raise ctypes.WinError(ctypes.get_last_error())
    return SecurityAttributes(ctypes.sizeof(SecurityAttributes), descriptor, False)


def make_directory(path: str, mode: int) -> None:
    sddl = _PRIVATE_DIRECTORY
    if mode & 0o004:
        sddl += _USERS_MAY_READ
    security = attributes(sddl)
    kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
    if not kernel32.CreateDirectoryW(path, ctypes.byref(security)):
        code = ctypes.get_last_error()
        raise OSError(0, ctypes.FormatError(code), path, code)

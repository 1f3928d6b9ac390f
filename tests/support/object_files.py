"""Reading the object files of Windows and macOS, which Debian's nm does not always know."""

import struct


def undefined_symbols(code):
    return set(_of_mach_o(code) if code.startswith(b"\xcf\xfa\xed\xfe") else _of_coff(code))


def _text(code, start):
    return code[start : code.index(b"\0", start)].decode()


def _of_mach_o(code):
    command = 32
    while struct.unpack_from("<I", code, command) != (2,):  # LC_SYMTAB
        command += struct.unpack_from("<I", code, command + 4)[0]
    table, count, names = struct.unpack_from("<III", code, command + 8)
    for name, kind in struct.iter_unpack("<IB11x", code[table : table + 16 * count]):
        if kind == 1:  # external, and in no section
            yield _text(code, names + name).removeprefix("_")


def _of_coff(code):
    place, count = struct.unpack_from("<II", code, 8)
    names = place + 18 * count
    while place < names:
        name, section, extra = struct.unpack_from("<8s4xh3xB", code, place)
        if section == 0 and name[0]:
            yield name.rstrip(b"\0").decode()
        elif section == 0:
            yield _text(code, names + int.from_bytes(name[4:], "little"))
        place += 18 * (1 + extra)

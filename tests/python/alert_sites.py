"""Finds the functions of an x86-64 library of torch that can report a nondeterministic kernel.

Such a function calls at::Context::alertNotDeterministic. Reading the calls from the machine code
needs no GPU, and unlike torch's documentation it cannot be out of date. `python alert_sites.py
LIBRARY` prints them.
"""

import re
import subprocess
import sys

import numpy as np

SYMBOL = np.dtype(
    [("name", "<u4"), ("kind", "<u2"), ("section", "<u2"), ("address", "<u8"), ("size", "<u8")]
)


def _output(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


class Library:
    def __init__(self, path):
        self.path, whole = str(path), np.memmap(path, np.uint8, "r")
        rows = re.findall(r"\] (\.\S+) +\w+ +(\w+) (\w+) (\w+)", _output("readelf", "-SW", path))
        #: Each section's address and bytes.
        self.sections = {
            name: (int(address, 16), whole[int(offset, 16) :][: int(size, 16)])
            for name, address, offset, size in rows
        }

    def _referring(self, section, opcode, target):
        """The addresses of the instructions with this opcode and a 32-bit offset to `target`."""
        start, code = self.sections[section]
        at = np.flatnonzero(code[:-8] == opcode[0])
        for i, byte in enumerate(opcode[1:], 1):
            at = at[code[at + i] == byte]
        offsets = np.asarray(code[at[:, None] + len(opcode) + np.arange(4)]).view("<i4")[:, 0]
        return start + at[start + at + len(opcode) + 4 + offsets == target]

    def callers(self, words):
        """The functions that call the imported one with `words` in its name, once for each call."""
        lines = _output("readelf", "-rW", self.path).splitlines()
        (slot,) = [line.split()[0] for line in lines if words in line and "JUMP_SLOT" in line]
        (stub,) = self._referring(".plt", b"\xff\x25", int(slot, 16))
        symbols, names = self.sections[".symtab"][1].view(SYMBOL), self.sections[".strtab"][1]
        starts, ends = symbols["address"], symbols["address"] + symbols["size"]
        found = []
        for call in self._referring(".text", b"\xe8", stub):
            name = symbols["name"][(starts <= call) & (call < ends)][0]
            found.append(names[name : name + 4096].tobytes().split(b"\0")[0].decode())
        return found


def alert_sites(path):
    """The names of the functions that alert, without namespaces, templates and arguments."""
    callers = Library(path).callers("alertNotDeterministic")
    names = _output("c++filt", "-p", *callers).replace("(anonymous namespace)::", "").splitlines()
    return {re.match(r"[\w:]+", name)[0].removeprefix("at::native::") for name in names}


if __name__ == "__main__":
    print(*sorted(alert_sites(sys.argv[1])), sep="\n")

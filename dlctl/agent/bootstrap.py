"""The first code to run on a host. It loads the agent's source from stdin, and starts the relay.

`python -c` runs this file in whatever Python the host has, so it must parse in very old versions
too. Its arguments are a marker to print and the oldest Python version that will do. The source is
imported from memory. Only its bytecode is cached, as compiling is most of an agent's start.
"""

import os
import sys

marker, oldest_python = sys.argv[1:3]
sys.path[:] = [folder for folder in sys.path if folder]
if sys.version_info[:2] < tuple(map(int, oldest_python.split("."))):
    os.write(1, (marker + " old " + sys.version.split()[0] + "\n").encode())
    sys.exit(1)

import contextlib
import hashlib
import importlib.util
import json
import marshal
import zlib


class MemoryImporter:
    """Imports modules from `sources`, in which a package's name ends in `.__init__`."""

    def __init__(self, sources):
        self.sources = sources

    def find_spec(self, name, path=None, target=None):
        is_package = name + ".__init__" in self.sources
        if not is_package and name not in self.sources:
            return None
        return importlib.util.spec_from_loader(name, self, is_package=is_package)

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        name = module.__name__
        source = self.sources[name if name in self.sources else name + ".__init__"]
        exec(self.code_of(name, source), vars(module))

    def code_of(self, name, source):
        # The module that says where the cache is cannot come from there itself.
        folder = getattr(sys.modules.get("dlctl.protocol.paths"), "bytecode_folder", None)
        key = (sys.version + name + source).encode()
        path = folder and folder() / hashlib.sha256(key).hexdigest()
        if path:
            with contextlib.suppress(OSError, EOFError, ValueError):
                return marshal.loads(path.read_bytes())
        code = compile(source, name, "exec", optimize=2)  # without docstrings
        if path:
            with contextlib.suppress(OSError):
                path.parent.mkdir(mode=0o700, exist_ok=True)
                partial = path.with_suffix("." + os.urandom(4).hex())
                partial.write_bytes(marshal.dumps(code))
                partial.replace(path)
        return code


os.write(1, (marker + " ready\n").encode())
stdin = sys.stdin.buffer
size, relay_arguments = json.loads(stdin.readline())
sys.meta_path.insert(0, MemoryImporter(json.loads(zlib.decompress(stdin.read(size)))))
importlib.import_module("dlctl.protocol.paths")
importlib.import_module("dlctl.agent.relay").main(**relay_arguments)

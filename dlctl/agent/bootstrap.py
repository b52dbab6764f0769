# Run by `python -c`, in whatever Python the host has, so it must parse in very old ones too.
# It reads the agent's sources from stdin, and runs them without touching the disk.
import os
import sys

sys.path[:] = [folder for folder in sys.path if folder]
if sys.version_info[:2] < tuple(map(int, sys.argv[2].split("."))):
    sys.exit(os.write(1, (sys.argv[1] + " old " + sys.version.split()[0] + "\n").encode()) and 1)

import importlib.util
import json
import zlib


class Sources(dict):
    def find_spec(self, name, path=None, target=None):
        if name not in self:
            return None
        return importlib.util.spec_from_loader(name, self, is_package="." not in name)

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        exec(compile(self[module.__name__], module.__name__, "exec"), vars(module))


os.write(1, (sys.argv[1] + " ready\n").encode())
parcel = json.loads(zlib.decompress(sys.stdin.buffer.read(int(sys.stdin.buffer.readline()))))
sys.meta_path.insert(0, Sources(parcel.pop("sources")))
importlib.import_module("dlctl_agent.relay").main(**parcel)

"""Python imports this file as it starts, because the script wrapper puts it on PYTHONPATH.

It loads the watcher, and removes itself from the path so that child processes never find it. It
then imports the `sitecustomize` that it was hiding.
"""

import os
import sys


def _leave_the_path() -> None:
    folder = os.path.dirname(__file__)
    sys.path[:] = [each for each in sys.path if each != folder]
    entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    os.environ["PYTHONPATH"] = os.pathsep.join(each for each in entries if each != folder)


def _load_watcher(setting: str) -> None:
    wrapper, channel, stack_file = setting.split(":", 2)
    if os.getppid() != int(wrapper):  # a shell script has started this Python
        return
    os.set_inheritable(int(channel), False)
    try:
        from dlctl.watcher.entry import install

        install(int(channel), stack_file)
    except Exception as error:
        import json

        os.write(int(channel), json.dumps({"error": repr(error)}).encode() + b"\n")


_leave_the_path()
if "DLCTL_WATCHER" in os.environ:
    _load_watcher(os.environ.pop("DLCTL_WATCHER"))
del sys.modules[__name__]
__import__(__name__)  # If the user has none, `site` ignores the ImportError.

"""What an agent keeps on disk: shipped files, Python environments and scripts' outputs."""

"""The strategies by which workers combine what they learn. base.py has their interface."""

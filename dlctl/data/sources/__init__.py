"""This package has the data sets that dlctl provides, over files or around the user's own."""

"""The checks of `jobtape doctor`."""
